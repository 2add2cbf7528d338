// Memory straight from the system, in huge pages where it has them.
#pragma once
#include <memory>

namespace forerun {

constexpr long HUGE_PAGE = 2 << 20;

// Only the pages that are touched take memory. Throws std::bad_alloc.
std::shared_ptr<char> map_memory(long bytes);

// Carves weights from large mappings, so that small matrices get huge pages too and none is rounded up to one. A
// mapping goes back to the system with the last piece of it.
class Arena {
 public:
  std::shared_ptr<char> allocate(long bytes);

 private:
  std::weak_ptr<char> mapping_;
  long used_ = 0, size_ = 0;
};

// A buffer that only grows. Growing loses its contents.
class Scratch {
 public:
  template <class T> T* get(long count) {
    long bytes = count * long(sizeof(T));
    if (bytes > size_) {
      memory_ = map_memory(bytes + bytes / 2);
      size_ = bytes + bytes / 2;
    }
    return reinterpret_cast<T*>(memory_.get());
  }

 private:
  std::shared_ptr<char> memory_;
  long size_ = 0;
};

}  // namespace forerun
