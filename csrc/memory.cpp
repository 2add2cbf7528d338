#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <new>

#include "kernels.h"

namespace forerun {

constexpr long ARENA_MAPPING = 256 << 20;

std::shared_ptr<char> map_memory(long bytes) {
  size_t size = bytes + HUGE_PAGE;
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  char* aligned = static_cast<char*>(start) + -reinterpret_cast<uintptr_t>(start) % HUGE_PAGE;
#ifdef MADV_HUGEPAGE
  madvise(aligned, bytes, MADV_HUGEPAGE);
#endif
  return {aligned, [=](char*) { munmap(start, size); }};
}

std::shared_ptr<char> Arena::allocate(long bytes) {
  std::shared_ptr<char> mapping = mapping_.lock();
  if (!mapping || used_ + bytes > size_) {
    mapping_ = mapping = map_memory(std::max(bytes, ARENA_MAPPING));
    size_ = std::max(bytes, ARENA_MAPPING);
    used_ = 0;
  }
  char* piece = mapping.get() + used_;
  used_ += (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
  return {mapping, piece};
}

}  // namespace forerun
