// Where a pool's threads run, and the memory that they read. ops/cpu/topology.py decides; this asks the system.
#pragma once
#include <vector>

namespace forerun {

// One thread's place.
struct Seat {
  std::vector<int> cpus;  // empty for any
  int node = -1;          // its NUMA node, or -1 where the machine has only one

  bool operator==(const Seat& other) const { return cpus == other.cpus && node == other.node; }
};
using Seats = std::vector<Seat>;

// Some bytes, and the NUMA node that should hold them.
struct NodeRange {
  const char *begin, *end;
  int node;
};

// A matrix as some of a job's items: `items` of them, from the job's `first_item` on.
struct JobPart {
  const char* data;
  long item_bytes, first_item, items;
};

// Divides it among the nodes of the first `threads` seats, as the job divides its items among those threads. A huge
// page is moved whole, so it goes to the reader of its first byte.
std::vector<NodeRange> node_ranges(const JobPart&, long job_items, const Seats&, int threads);

// Both are advice: where the system refuses or has no such call, nothing happens.
void take_seat(const Seat&);
void move_to_nodes(const std::vector<NodeRange>&);

}  // namespace forerun
