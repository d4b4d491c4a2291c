// What the generated kernels call. It includes no header, since those take longer to compile than the kernels do.
namespace treadle {

#define INLINE static inline __attribute__((always_inline))

enum Fault { NONE, BAD_INDEX, DIVIDED_BY_0, FAILED_CHECK };
static thread_local Fault fault;
static thread_local long turn;

// `table` holds a kernel's address, then its arguments, then the next kernel's, and at last a null.
extern "C" int run(void** table, int first, int last) {
  fault = NONE;
  for (turn = first; turn < last; turn++)
    for (void** next = table; *next && !fault;) next = ((void** (*)(void**)) * next)(next + 1);
  return fault;
}

// Its arguments are where to, where from, how many bytes, and how far each of the two places advances in a turn.
extern "C" void** move(void** p) {
  __builtin_memcpy((char*)p[0] + turn * (long)p[3], (char*)p[1] + turn * (long)p[4], (long)p[2]);
  return p + 5;
}

INLINE bool holds(bool condition, Fault otherwise) { return condition || (fault = otherwise, false); }
INLINE long long within(long long index, long long size) { return holds(0 <= index && index < size, BAD_INDEX) * index; }
INLINE long long from_either_end(long long index, long long size) { return within(index + (index < 0) * size, size); }

// As in torch, a NaN comes through.
template <class T> INLINE T larger(T a, T b) { return (a > b) | (a != a) ? a : b; }
template <class T> INLINE T smaller(T a, T b) { return (a < b) | (a != a) ? a : b; }
template <class T> INLINE T abs(T x) { return x < 0 ? -x : x; }
template <class T> INLINE T huber(T x, T delta) { return abs(x) < delta ? x * x / 2 : delta * (abs(x) - delta / 2); }

#define FOR_DOUBLE(name) INLINE double name(double x) { return __builtin_##name(x); }
#define FOR_BOTH(name) FOR_DOUBLE(name) INLINE float name(float x) { return __builtin_##name##f(x); }
FOR_BOTH(sqrt) FOR_BOTH(atanh) FOR_BOTH(erf) FOR_BOTH(expm1) FOR_BOTH(floor) FOR_BOTH(ceil) FOR_BOTH(trunc) FOR_BOTH(rint)
FOR_BOTH(tan) FOR_BOTH(asin) FOR_BOTH(acos) FOR_BOTH(atan) FOR_BOTH(sinh) FOR_BOTH(cosh)
FOR_DOUBLE(exp) FOR_DOUBLE(tanh) FOR_DOUBLE(log) FOR_DOUBLE(log1p) FOR_DOUBLE(sin) FOR_DOUBLE(cos)

// As in Python, the remainder has the sign of the divisor.
template <class T> INLINE T remainder(T a, T b) {
  T rest;
  if constexpr (T(0.5) != 0) rest = __builtin_fmod(a, b);
  else rest = holds(b, DIVIDED_BY_0) && b + 1 ? a % b : 0;
  return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}
template <class T> INLINE T floor_divide(T a, T b) {
  if constexpr (T(0.5) != 0) return b ? rint((a - remainder(a, b)) / b) : a / b;
  else return holds(b, DIVIDED_BY_0) ? (a - remainder(a, b)) / b : 0;
}

// The C library's functions take one number at a time. Those below are plain arithmetic, which fills the vector lanes.
INLINE float power_of_two(int exponent) {
  union { int bits; float value; } number = {(exponent + 127) << 23};
  return number.value;
}

// exp(x) = 2^n * exp(r), with a Taylor series for the small r. ln 2 is in two parts, of which the first is exact.
INLINE float exp(float x) {
  const float y = x > -110.f ? (x < 89.f ? x : 89.f) : -110.f;
  const int n = (int)(y * 1.44269504f + 200.5f) - 200;
  const float r = y - n * 0.693359375f + n * 2.12194440e-4f;
  const float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  const float series = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * tail)));
  return x != x ? x : series * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

// A minimax fit of tanh(x) / x as a ratio of polynomials in x * x. By 8.6 it has passed 1, where it is cut off.
INLINE float tanh(float x) {
  x = x > 8.6f ? 8.6f : x;
  x = x < -8.6f ? -8.6f : x;
  const float s = x * x;
  const float above = 1 + s * (0.134528588f + s * (0.00358164339f + s * (2.20669448e-05f + s * 1.54896385e-08f)));
  const float below = 1 + s * (0.467861885f + s * (0.026202339f + s * (0.000342798445f + s * 8.62372046e-07f)));
  float ratio = x * above / below;
  ratio = ratio > 1.f ? 1.f : ratio;
  return ratio < -1.f ? -1.f : ratio;
}

// x = 2^n * m, with m within a factor of sqrt(2) from 1. Then log(m) = 2 * atanh(s), for a small s.
INLINE float log(float x) {
  const bool is_tiny = x < 0x1p-126f;
  union { float value; int bits; } m = {is_tiny ? x * 0x1p23f : x};
  const int shift = (m.bits & 0x7fffffff) - 0x3f3504f3 >> 23, n = shift - 23 * is_tiny;
  m.bits -= shift * (1 << 23);
  const float s = (m.value - 1) / (m.value + 1), t = s * s;
  const float series = 2 * s + 2 * s * t * (1.f / 3 + t * (1.f / 5 + t * (1.f / 7 + t * (1.f / 9))));
  const float special = x == 0 ? -__builtin_inff() : x < 0 ? __builtin_nanf("") : x;
  return (x > 0) & (x < __builtin_inff()) ? n * 0.693359375f + (series - n * 2.12194440e-4f) : special;
}

// The ratio makes up for what 1 + x lost in rounding.
INLINE float log1p(float x) {
  const float sum = 1 + x;
  return (sum == 1) | (sum == __builtin_inff()) ? x : log(sum) * (x / (sum - 1));
}

// sin(x + quarters * pi / 2) = +-sin(r), with r within a quarter turn from 0. Adding ROUNDER drops a double's fraction.
INLINE float sine(double x, int quarters) {
  constexpr double PI = 3.141592653589793, REST_OF_PI = 1.2246467991473532e-16, ROUNDER = 0x1.8p52;
  union { double value; long long bits; } halves = {x * (1 / PI) + 0.5 * quarters + ROUNDER};
  const double n = halves.value - ROUNDER - 0.5 * quarters;
  const float r = smaller(larger(float(x - n * PI - n * REST_OF_PI), -1.6f), 1.6f), s = r * r;
  const float tail = 1.f / 362880 - s * (1.f / 39916800 - s * (1.f / 6227020800));
  const float series = smaller(larger(r - r * s * (1.f / 6 - s * (1.f / 120 - s * (1.f / 5040 - s * tail))), -1.f), 1.f);
  return int(halves.bits) & 1 ? -series : series;
}
INLINE float sin(float x) { return sine(x, 0); }
INLINE float cos(float x) { return sine(x, 1); }

template <class T> INLINE T sigmoid(T x) { return 1 / (1 + exp(-x)); }

// A tile's sums, and one row of the panel, must fit in the vector registers: 32 with AVX-512, else 16.
#if defined(__AVX512F__)
constexpr int LANES = 16, TILE_VECS = 4;
#elif defined(__AVX__)
constexpr int LANES = 8, TILE_VECS = 2;
#else
constexpr int LANES = 4, TILE_VECS = 2;
#endif
constexpr int TILE_ROWS = 6, STRIP = TILE_VECS * LANES;
typedef float Vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
#define UNROLLED _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

// The lanes of `a` and `b` in turn, from lane FROM on.
template <int FROM, int... LANE> INLINE Vec zip(Vec a, Vec b) {
  if constexpr (sizeof...(LANE) < LANES) return zip<FROM, LANE..., sizeof...(LANE)>(a, b);
  else return Vec{(LANE % 2 ? b : a)[FROM + LANE / 2]...};
}

// Up to LANES rows of LANES numbers, into a square whose other columns are zero.
static __attribute__((noinline)) void transpose(const float* from, long stride, int count, float* to, long to_stride) {
  Vec rows[LANES], zipped[LANES];
  UNROLLED for (int row = 0; row < LANES; row++) rows[row] = row < count ? *(const Vec*)(from + row * stride) : Vec{};
  UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++) {
    UNROLLED for (int row = 0; row < LANES / 2; row++) {
      zipped[2 * row] = zip<0>(rows[row], rows[row + LANES / 2]);
      zipped[2 * row + 1] = zip<LANES / 2>(rows[row], rows[row + LANES / 2]);
    }
    UNROLLED for (int row = 0; row < LANES; row++) rows[row] = zipped[row];
  }
  UNROLLED for (int row = 0; row < LANES; row++) *(Vec*)(to + row * to_stride) = rows[row];
}

// A matrix whose sides are multiples of LANES, into a row-major [COLS, ROWS] one.
template <int ROWS, int COLS> static void transpose_squares(const float* from, long stride, float* to) {
  ROLLED for (int row = 0; row < ROWS; row += LANES)
    ROLLED for (int col = 0; col < COLS; col += LANES)
      transpose(from + row * stride + col, stride, LANES, to + col * ROWS + row, ROWS);
}

// out = start + left * right. `left` is [M, K] and `right` is [K, N], with any strides, and `out` is row-major.
// START_M is the stride between the rows of `start`, which may be `out`; it is -1 where there is nothing to add.
// At these sizes a BLAS spends much of its time choosing and packing, and torch's leaves AVX-512 unused on AMD.
template <int M, int K, int N, long LEFT_M, long LEFT_K, long RIGHT_K, long RIGHT_N, long START_M>
struct Product {
  static void run(float* out, const float* left, const float* right, const float* start) {
    if constexpr (LEFT_K == 1 && RIGHT_K == 1 && K >= LANES && (M <= 2 || N <= LANES / 4)) {
      dots(out, left, right, start);
    } else if constexpr (N <= LANES / 2 && M >= STRIP && M <= 1024 && LEFT_M == 1 && START_M < 0) {
      // A first layer's gradient has too few columns to fill the lanes. Its transpose has the same sums, and does.
      float turned[N * M];
      Product<N, K, M, RIGHT_N, RIGHT_K, LEFT_K, LEFT_M, -1>::run(turned, right, left, turned);
      ROLLED for (int row = 0; row < M; row++)
        for (int col = 0; col < N; col++) out[row * N + col] = turned[col * M + row];
    } else if constexpr (RIGHT_K == 1 && M % (2 * LANES) == 0 && N % LANES == 0 && 4 * M <= K && 4 * M <= N && M * N <= 16384) {
      // A wide layer on few rows. Packing would transpose its weights, where the transposed product packs the rows.
      alignas(64) float turned[N * M];
      if constexpr (START_M >= 0) transpose_squares<M, N>(start, START_M, turned);
      Product<N, K, M, RIGHT_N, RIGHT_K, LEFT_K, LEFT_M, START_M < 0 ? -1 : M>::run(turned, right, left, turned);
      transpose_squares<N, M>(turned, M, out);
    } else {
      constexpr int WHOLE = N / STRIP * STRIP;
      if constexpr (WHOLE > 0)
        ROLLED for (int col = 0; col < WHOLE; col += STRIP) strip<STRIP>(out + col, left, right + col * RIGHT_N, start + col);
      if constexpr (N > WHOLE) strip<N - WHOLE>(out + WHOLE, left, right + WHOLE * RIGHT_N, start + WHOLE);
    }
  }

  // For few rows or columns, which would not repay a panel.
  static void dots(float* out, const float* left, const float* right, const float* start) {
    ROLLED for (int row = 0; row < M; row++)
      ROLLED for (int col = 0; col < N; col++) {
        const float *a = left + row * LEFT_M, *b = right + col * RIGHT_N;
        Vec sums = {};
        for (int k = 0; k + LANES <= K; k += LANES) sums += *(const Vec*)(a + k) * *(const Vec*)(b + k);
        if constexpr (K % LANES) sums += last<K % LANES>(*(const Vec*)(a + K - LANES) * *(const Vec*)(b + K - LANES));
        const float sum = across<LANES>(sums);
        out[row * N + col] = START_M < 0 ? sum : sum + start[row * START_M + col];
      }
  }

  // With zeros in all but the last COUNT lanes.
  template <int COUNT, int... LANE> INLINE Vec last(Vec terms) {
    if constexpr (sizeof...(LANE) < LANES) return last<COUNT, LANE..., sizeof...(LANE)>(terms);
    else return Vec{(LANE < LANES - COUNT ? 0 : terms[LANE])...};
  }

  template <int WIDTH, int... LANE> INLINE float across(Vec sums) {
    if constexpr (WIDTH == 1) return sums[0];
    else if constexpr (sizeof...(LANE) < LANES) return across<WIDTH, LANE..., sizeof...(LANE)>(sums);
    else return across<WIDTH / 2>(sums + Vec{sums[LANE ^ (WIDTH / 2)]...});
  }

  // COLS columns of the result.
  template <int COLS> static void strip(float* out, const float* left, const float* right, const float* start) {
    constexpr int WIDTH = (COLS + LANES - 1) / LANES * LANES, WHOLE = M / TILE_ROWS * TILE_ROWS;
    constexpr bool PACKS = RIGHT_N != 1 || COLS != WIDTH || (RIGHT_K != WIDTH && M > 2 * TILE_ROWS);
    constexpr long STRIDE = PACKS ? WIDTH : RIGHT_K;
    alignas(64) float packed[PACKS ? K * WIDTH : 1];
    if constexpr (PACKS) pack<COLS, WIDTH>(right, packed);
    const float* panel = PACKS ? packed : right;
    if constexpr (WHOLE > 0)
      ROLLED for (int row = 0; row < WHOLE; row += TILE_ROWS)
        tile<TILE_ROWS, COLS, STRIDE>(out + row * N, left + row * LEFT_M, panel, start + row * START_M);
    if constexpr (M > WHOLE)
      tile<M - WHOLE, COLS, STRIDE>(out + WHOLE * N, left + WHOLE * LEFT_M, panel, start + WHOLE * START_M);
  }

  // Copies COLS columns of `right` into a row-major [K, WIDTH] panel, padded with zeros.
  template <int COLS, int WIDTH> static void pack(const float* __restrict right, float* __restrict panel) {
    if constexpr (RIGHT_K == 1 && K >= LANES) {
      ROLLED for (int col = 0; col < COLS; col += LANES)
        ROLLED for (int next = 0; next < K; next += LANES) {
          const int k = smaller(next, K - LANES);  // the last square may overlap the one before
          transpose(right + col * RIGHT_N + k, RIGHT_N, COLS - col, panel + k * WIDTH + col, WIDTH);
        }
    } else {
      if constexpr (COLS < WIDTH) __builtin_memset(panel, 0, 4 * K * WIDTH);
      ROLLED for (int k = 0; k < K; k++)
        if constexpr (RIGHT_N == 1) __builtin_memcpy(panel + k * WIDTH, right + k * RIGHT_K, 4 * COLS);
        else ROLLED for (int col = 0; col < COLS; col++) panel[k * WIDTH + col] = right[k * RIGHT_K + col * RIGHT_N];
    }
  }

  // ROWS rows of a strip, summed in registers.
  template <int ROWS, int COLS, long STRIDE>
  INLINE void tile(float* out, const float* left, const float* panel, const float* start) {
    constexpr int VECS = (COLS + LANES - 1) / LANES, FULL = COLS / LANES, REST = 4 * (COLS % LANES);
    Vec sums[ROWS][VECS];
    UNROLLED for (int row = 0; row < ROWS; row++)
      UNROLLED for (int vec = 0; vec < VECS; vec++) {
        Vec first = {};
        if (START_M >= 0 && vec < FULL) first = *(const Vec*)(start + row * START_M + vec * LANES);
        else if (START_M >= 0) __builtin_memcpy(&first, start + row * START_M + vec * LANES, REST);
        sums[row][vec] = first;
      }
    ROLLED for (int k = 0; k < K; k++)
      UNROLLED for (int row = 0; row < ROWS; row++)
        UNROLLED for (int vec = 0; vec < VECS; vec++)
          sums[row][vec] += left[row * LEFT_M + k * LEFT_K] * *(const Vec*)(panel + k * STRIDE + vec * LANES);
    UNROLLED for (int row = 0; row < ROWS; row++)
      UNROLLED for (int vec = 0; vec < VECS; vec++) {
        const Vec sum = sums[row][vec];
        if (vec < FULL) *(Vec*)(out + row * N + vec * LANES) = sum;
        else __builtin_memcpy(out + row * N + vec * LANES, &sum, REST);
      }
  }
};

}  // namespace treadle
