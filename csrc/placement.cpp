#include "placement.h"

#include <algorithm>
#include <cstdint>

#include "memory.h"

#if defined(__linux__)
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace forerun {

std::vector<NodeRange> node_ranges(const JobPart& part, long job_items, const Seats& seats, int threads) {
  auto border = [&](int thread) {
    const long item = std::clamp(job_items * thread / threads - part.first_item, 0L, part.items);
    const char* share = part.data + item * part.item_bytes;
    return share + -reinterpret_cast<uintptr_t>(share) % HUGE_PAGE;
  };
  std::vector<NodeRange> ranges;
  for (int thread = 0; thread < threads; thread++) {
    const NodeRange own{border(thread), border(thread + 1), seats[thread].node};
    if (own.node < 0 || own.begin == own.end) continue;
    if (!ranges.empty() && ranges.back().node == own.node) ranges.back().end = own.end;
    else ranges.push_back(own);
  }
  return ranges;
}

#if defined(__linux__)

void take_seat(const Seat& seat) {
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  for (int cpu : seat.cpus) CPU_SET(cpu, &cpus);  // it ignores numbers that it has no room for
  if (CPU_COUNT(&cpus)) sched_setaffinity(0, sizeof cpus, &cpus);
}

// Unlike mbind, move_pages splits no mapping, of which a model with many experts would have too many.
void move_to_nodes(const std::vector<NodeRange>& ranges) {
  constexpr int ONLY_OWN_PAGES = 1 << 1;  // MPOL_MF_MOVE, whose header comes with libnuma
  const long page = sysconf(_SC_PAGESIZE);
  for (const NodeRange& range : ranges) {
    std::vector<const char*> pages;
    for (const char* at = range.begin; at < range.end; at += page) pages.push_back(at);
    std::vector<int> nodes(pages.size(), range.node), statuses(pages.size());
    syscall(SYS_move_pages, 0, pages.size(), pages.data(), nodes.data(), statuses.data(), ONLY_OWN_PAGES);
  }
}

#else

void take_seat(const Seat&) {}
void move_to_nodes(const std::vector<NodeRange>&) {}

#endif

}  // namespace forerun
