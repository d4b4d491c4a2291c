// out = left * right (+ bias), for small float matrices whose sizes and strides are known when compiling.
#include <ATen/cpu/vec/vec.h>

namespace treadle {

using Vec = at::vec::Vectorized<float>;
constexpr int LANES = Vec::size();
// A tile's sums, and one row of the panel, must fit in the vector registers: 32 with AVX-512, else 16.
constexpr int TILE_ROWS = 6, TILE_VECS = LANES == 16 ? 4 : 2;

// Copies COLS columns of `right` into a row-major [K, WIDTH] panel, padded with zeros.
template <int K, int COLS, int WIDTH, long K_STRIDE, long COL_STRIDE>
inline void pack(const float* __restrict__ right, float* __restrict__ panel) {
  constexpr int BLOCK = 16;
  constexpr int BLOCKED_K = K_STRIDE == 1 ? K / BLOCK * BLOCK : 0, BLOCKED_COLS = COLS / BLOCK * BLOCK;
  for (int col = 0; col < BLOCKED_COLS; col += BLOCK)
    for (int k = 0; k < BLOCKED_K; k += BLOCK)
      at::vec::transpose_mxn<float, BLOCK, BLOCK>(
          right + col * COL_STRIDE + k, COL_STRIDE, panel + k * WIDTH + col, WIDTH);
  for (int k = 0; k < BLOCKED_K; k++)
    for (int col = BLOCKED_COLS; col < WIDTH; col++)
      panel[k * WIDTH + col] = col < COLS ? right[k * K_STRIDE + col * COL_STRIDE] : 0;
  for (int k = BLOCKED_K; k < K; k++)
    for (int col = 0; col < WIDTH; col++)
      panel[k * WIDTH + col] = col < COLS ? right[k * K_STRIDE + col * COL_STRIDE] : 0;
}

// ROWS rows of the result, summed in registers.
template <int ROWS, int K, int COLS, int VECS, long ROW_STRIDE, long K_STRIDE, int N>
inline void tile(const float* left, const float* panel, const float* bias, float* out) {
  Vec sums[ROWS][VECS];
#pragma GCC unroll 8
  for (int row = 0; row < ROWS; row++)
#pragma GCC unroll 8
    for (int vec = 0; vec < VECS; vec++) sums[row][vec] = Vec::loadu(bias + vec * LANES);
  for (int k = 0; k < K; k++)
#pragma GCC unroll 8
    for (int row = 0; row < ROWS; row++) {
      const Vec factor(left[row * ROW_STRIDE + k * K_STRIDE]);
#pragma GCC unroll 8
      for (int vec = 0; vec < VECS; vec++)
        sums[row][vec] = at::vec::fmadd(factor, Vec::loadu(panel + (k * VECS + vec) * LANES), sums[row][vec]);
    }
#pragma GCC unroll 8
  for (int row = 0; row < ROWS; row++)
#pragma GCC unroll 8
    for (int vec = 0; vec < VECS; vec++)
      sums[row][vec].store(out + row * N + vec * LANES, std::min(LANES, COLS - vec * LANES));
}

// COLS columns of the result.
template <int M, int K, int N, int COLS, long LEFT_M, long LEFT_K, long RIGHT_K, long RIGHT_N>
inline void strip(const float* left, const float* right, const float* bias, float* out) {
  constexpr int VECS = (COLS + LANES - 1) / LANES, WHOLE = M / TILE_ROWS * TILE_ROWS;
  alignas(64) float panel[K * VECS * LANES], start[VECS * LANES] = {};
  pack<K, COLS, VECS * LANES, RIGHT_K, RIGHT_N>(right, panel);
  if (bias) std::copy_n(bias, COLS, start);
  for (int row = 0; row < WHOLE; row += TILE_ROWS)
    tile<TILE_ROWS, K, COLS, VECS, LEFT_M, LEFT_K, N>(left + row * LEFT_M, panel, start, out + row * N);
  if constexpr (M > WHOLE)
    tile<M - WHOLE, K, COLS, VECS, LEFT_M, LEFT_K, N>(left + WHOLE * LEFT_M, panel, start, out + WHOLE * N);
}

// `left` is [M, K] and `right` is [K, N], with any strides. `out` is row-major. `bias` is [N], or null.
template <int M, int K, int N, long LEFT_M, long LEFT_K, long RIGHT_K, long RIGHT_N>
__attribute__((noinline)) void matmul(float* out, const float* left, const float* right, const float* bias = nullptr) {
  constexpr int COLS = TILE_VECS * LANES, WHOLE = N / COLS * COLS;
  // A first layer's gradient has too few columns to fill the lanes. Its transpose has the same sums, and does.
  if constexpr (N <= LANES / 2 && M >= COLS && LEFT_M == 1)
    if (!bias) {
      float turned[N * M];
      matmul<N, K, M, RIGHT_N, RIGHT_K, LEFT_K, LEFT_M>(turned, right, left);
      for (int row = 0; row < M; row++)
        for (int col = 0; col < N; col++) out[row * N + col] = turned[col * M + row];
      return;
    }
  if constexpr (WHOLE > 0)
    for (int col = 0; col < WHOLE; col += COLS)
      strip<M, K, N, COLS, LEFT_M, LEFT_K, RIGHT_K, RIGHT_N>(
          left, right + col * RIGHT_N, bias ? bias + col : nullptr, out + col);
  if constexpr (N > WHOLE)
    strip<M, K, N, N - WHOLE, LEFT_M, LEFT_K, RIGHT_K, RIGHT_N>(
        left, right + WHOLE * RIGHT_N, bias ? bias + WHOLE : nullptr, out + WHOLE);
}

}  // namespace treadle
