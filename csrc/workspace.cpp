#include "workspace.h"

#include <pthread.h>

namespace forerun {
namespace {

std::atomic<Workspace*> newest{nullptr};  // no lock, since a fork could catch one held
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { newest = nullptr; });

}  // namespace

Workspace& Workspace::shared(const Seats& seats, Use use) {
  for (;;) {
    Workspace* head = newest;
    for (Workspace* workspace = head; workspace; workspace = workspace->older)
      if (workspace->use == use && workspace->pool.seats() == seats) return *workspace;
    auto fresh = std::make_unique<Workspace>(seats, use);
    fresh->older = head;
    if (newest.compare_exchange_strong(head, fresh.get())) return *fresh.release();
  }
}

}  // namespace forerun
