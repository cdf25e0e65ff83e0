// Finds memory that two streams touch with nothing to order them, by vector clocks. Callers hold one lock.
#pragma once

#include <map>

#include "simulator.h"

namespace simulator {

// For each stream's number, how much of its work is known to be complete.
using Clock = std::map<int, int64_t>;

void merge(Clock& into, const Clock& other);
bool covers(const Clock& later, const Clock& earlier);

// The latest work of stream `number`, which stands at `clock`, makes this access. A race is a fault.
void check_access(int number, const Clock& clock, const std::string& name, const Access& access);
// No work will be issued that is not ordered after `clock`.
void forget_accesses(const Clock& clock);

}  // namespace simulator
