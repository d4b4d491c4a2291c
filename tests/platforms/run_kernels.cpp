// Runs a table of compiled kernels: `run_kernels LIBRARY BYTES ENTRY...`, where an entry is a kernel's name, or the
// offset of an argument. The memory comes on stdin and goes back on stdout, followed by the table's result as a byte.
#include <dlfcn.h>

#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <vector>

int main(int count, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return std::fputs(dlerror(), stderr), 1;
  const size_t size = std::atol(arguments[2]);
  char* memory = (char*)std::aligned_alloc(64, size);
  if (std::fread(memory, 1, size, stdin) != size) return 1;
  std::vector<void*> table;
  for (char** entry = arguments + 3; entry < arguments + count; entry++)
    table.push_back(std::isdigit(**entry) ? memory + std::atol(*entry) : dlsym(library, *entry));
  table.push_back(nullptr);
  const int result = ((int (*)(void**, int, int))dlsym(library, "run"))(table.data(), 0, 1);
  std::fwrite(memory, 1, size, stdout);
  std::putchar(result);
}
