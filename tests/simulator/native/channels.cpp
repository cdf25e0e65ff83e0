#include "channels.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <deque>

#include "simulator.h"

namespace simulator {
namespace {

constexpr size_t kLabelBytes = 64;
constexpr int kPollMilliseconds = 100;

// Turns a wait that would never end into a fault.
class Patience {
 public:
  void check(const std::string& awaited, int peer) const {
    static const char* given = getenv("SIMULATED_GPU_PATIENCE");
    static const std::chrono::seconds most(given ? atoi(given) : 900);
    if (std::chrono::steady_clock::now() - began_ > most)
      fault("a deadlock: member " + std::to_string(peer) + " of the group has not come to " + awaited);
  }

  void await_input(int socket, int peer) const {
    for (pollfd input{socket, POLLIN, 0}; poll(&input, 1, kPollMilliseconds) <= 0;)
      check("its first transfer", peer);
  }

 private:
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
};

struct Address {
  sockaddr_un value{AF_UNIX, {}};

  Address(const std::string& name, int rank) {
    (name + "/" + std::to_string(rank)).copy(value.sun_path + 1, sizeof value.sun_path - 1);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&value); }
};

int new_socket() {
  const int made = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (made < 0) fault("there are too many sockets; raise `ulimit -n`");
  return made;
}

// One message on its way: first its label, and then its data.
class Passage {
 public:
  Passage(const Message& message, bool is_send)
      : message_(message), is_send_(is_send), label_(message.label) {
    label_.resize(kLabelBytes);
  }

  const Message& message() const { return message_; }
  bool is_send() const { return is_send_; }
  bool is_done() const { return moved_ == kLabelBytes + message_.bytes; }

  // Moves what it can without waiting, and says whether that was anything.
  bool advance(int socket) {
    const bool in_label = moved_ < kLabelBytes;
    char* next = in_label ? label_.data() + moved_ : message_.data + (moved_ - kLabelBytes);
    const size_t left = kLabelBytes + (in_label ? 0 : message_.bytes) - moved_;
    const ssize_t count = is_send_ ? send(socket, next, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                   : recv(socket, next, left, MSG_DONTWAIT);
    if (count <= 0) return false;
    moved_ += count;
    if (moved_ == kLabelBytes && message_.label != label_.c_str())
      fault("transfers are out of order: this rank is at " + message_.label + ", and member " +
            std::to_string(message_.route.peer) + " of the group at " + label_.c_str());
    return true;
  }

 private:
  Message message_;
  bool is_send_;
  std::string label_;
  size_t moved_ = 0;
};

}  // namespace

Channels::Channels(const std::string& name, int rank) : name_(name), rank_(rank), listener_(new_socket()) {
  if (bind(listener_, Address(name, rank).get(), sizeof(sockaddr_un)) || listen(listener_, SOMAXCONN))
    fault("two processes are the same member of a group");
}

void Channels::connect(const std::vector<Route>& outgoing, const std::vector<Route>& incoming) {
  const Patience patience;
  std::map<Route, int> offered;
  for (const Route& route : outgoing) {
    if (outgoing_.count(route) || offered.count(route)) continue;
    const int socket = offered[route] = new_socket();
    while (::connect(socket, Address(name_, route.peer).get(), sizeof(sockaddr_un))) {
      patience.check("its start", route.peer);
      usleep(2'000);
    }
    const Route back{rank_, route.is_collective};
    send(socket, &back, sizeof back, MSG_NOSIGNAL);
  }
  char welcome = 0;
  for (const Route& route : incoming) {
    if (incoming_.count(route)) continue;
    while (!unclaimed_.count(route)) {
      patience.await_input(listener_, route.peer);
      const int socket = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC);
      Route from;
      if (recv(socket, &from, sizeof from, MSG_WAITALL) == sizeof from) unclaimed_[from] = socket;
    }
    send(unclaimed_[route], &welcome, 1, MSG_NOSIGNAL);
    std::lock_guard lock(mutex_);
    incoming_.insert(unclaimed_.extract(route));
  }
  for (const auto& [route, socket] : offered) {
    patience.await_input(socket, route.peer);
    recv(socket, &welcome, 1, 0);
  }
  std::lock_guard lock(mutex_);
  outgoing_.merge(offered);
}

void Channels::exchange(const std::vector<Message>& sends, const std::vector<Message>& receives) {
  std::map<int, std::deque<Passage>> queues;  // by socket
  {
    std::lock_guard lock(mutex_);
    for (const Message& message : sends) queues[outgoing_.at(message.route)].emplace_back(message, true);
    for (const Message& message : receives) queues[incoming_.at(message.route)].emplace_back(message, false);
  }
  const Patience patience;
  while (!is_aborted_) {
    std::vector<pollfd> blocked;
    for (auto& [socket, queue] : queues) {
      while (!queue.empty() && queue.front().advance(socket))
        if (queue.front().is_done()) queue.pop_front();
      if (queue.empty()) continue;
      patience.check(queue.front().message().label, queue.front().message().route.peer);
      blocked.push_back({socket, short(queue.front().is_send() ? POLLOUT : POLLIN), 0});
    }
    if (blocked.empty()) return;
    poll(blocked.data(), blocked.size(), kPollMilliseconds);
    // A peer that has died is waited for, as NCCL would, so that the program's own watchdog gets to speak.
    for (const pollfd& socket : blocked)
      if (socket.revents & POLLHUP) usleep(1'000);
  }
}

void Channels::close() {
  ::close(listener_);
  for (const auto* sockets : {&outgoing_, &incoming_, &unclaimed_})
    for (const auto& [route, socket] : *sockets) ::close(socket);
}

}  // namespace simulator
