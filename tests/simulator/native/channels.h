// Messages between the ranks of one communicator, over Unix sockets in the abstract namespace.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

namespace simulator {

// One direction to one peer. Collectives and point-to-point transfers keep their own orders, as in NCCL.
struct Route {
  int peer;
  bool is_collective;

  bool operator<(const Route& other) const {
    return std::tie(peer, is_collective) < std::tie(other.peer, other.is_collective);
  }
};

struct Message {
  Route route;
  std::string label;  // the operation, its count and its type, on which both ends must agree
  char* data;
  size_t bytes;
};

class Channels {
 public:
  Channels(const std::string& name, int rank);

  // As in NCCL, the first use of a route holds the host until the peer has come to its end of it.
  void connect(const std::vector<Route>& outgoing, const std::vector<Route>& incoming);
  // Moves all of these at once. Like NCCL's, a large send ends only when its peer receives.
  void exchange(const std::vector<Message>& sends, const std::vector<Message>& receives);
  // Gives up every exchange, now and later.
  void abort() { is_aborted_ = true; }
  void close();

 private:
  std::string name_;
  int rank_;
  int listener_;
  std::map<Route, int> outgoing_, incoming_;  // sockets
  std::map<Route, int> unclaimed_;            // from peers that came first
  std::mutex mutex_;                          // of those three
  std::atomic<bool> is_aborted_ = false;
};

}  // namespace simulator
