#include "races.h"

#include <algorithm>
#include <deque>

namespace simulator {
namespace {

struct Record {
  int64_t tick;
  std::string name;
  Access access;
};

// By stream, oldest first. Never destroyed, since torch's threads outlive the statics.
auto& history = *new std::map<int, std::deque<Record>>;

int64_t tick_of(const Clock& clock, int number) {
  const auto found = clock.find(number);
  return found == clock.end() ? 0 : found->second;
}

bool conflict(const Access& a, const Access& b) {
  const auto a_start = uintptr_t(a.start), b_start = uintptr_t(b.start);
  return (a.writes || b.writes) && a_start < b_start + b.bytes && b_start < a_start + a.bytes;
}

std::string describe(const std::string& name, const Access& access, int number) {
  return name + " on stream " + std::to_string(number) + (access.writes ? " writes" : " reads");
}

}  // namespace

void merge(Clock& into, const Clock& other) {
  for (const auto& [number, tick] : other) into[number] = std::max(into[number], tick);
}

bool covers(const Clock& later, const Clock& earlier) {
  return std::all_of(earlier.begin(), earlier.end(),
                     [&](const auto& entry) { return tick_of(later, entry.first) >= entry.second; });
}

void check_access(int number, const Clock& clock, const std::string& name, const Access& access) {
  if (!access.bytes || !is_on_device(access.start)) return;
  for (const auto& [other, records] : history) {
    const int64_t known = tick_of(clock, other);
    for (auto record = records.rbegin(); record != records.rend() && record->tick > known; ++record)
      if (conflict(access, record->access))
        fault("a race: " + describe(name, access, number) + " memory that " +
              describe(record->name, record->access, other) + ", and has not waited for that");
  }
  history[number].push_back({tick_of(clock, number), name, access});
}

void forget_accesses(const Clock& clock) {
  for (auto& [number, records] : history)
    while (!records.empty() && records.front().tick <= tick_of(clock, number)) records.pop_front();
}

}  // namespace simulator
