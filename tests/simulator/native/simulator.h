// What the stand-ins for NVIDIA's libraries share. docs/simulator.md says how the parts fit together.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <future>
#include <string>
#include <vector>

namespace simulator {

// Ends the process with a message and Python's stacks: the program did what a GPU would not forgive.
[[noreturn]] void fault(const std::string& what);

// What the program has asked of the GPU so far. Mirrored in simulated_gpu/counts.py.
struct Counts {
  int64_t launches;  // of kernels, copies and memsets, apart from those below
  int64_t gemms;
  int64_t attentions;  // cuDNN's
  int64_t transfers;   // NCCL's launches: a group of sends and receives is one
  int64_t connections;
  int64_t events;
  int64_t syncs;
  int64_t graph_launches;
  int64_t gemm_workspace_bytes;  // of the last cuBLASLt product
  int64_t transfer_priority;     // of the stream of the last transfer; lower is more urgent
};
extern Counts counts;

// ---- values.cpp: what is computed

// Whether every result is computed and every access checked, as it is without --no-values.
bool is_exact();
// Whether work whose largest buffer has this size is computed.
bool computes(size_t bytes);
// The same for an operator that writes mostly integers or flags.
bool computes_indices(size_t bytes);
// The same for a transfer, on which all ranks must agree.
bool delivers(size_t bytes);
// Whether the kernels of csrc/ and the GEMMs are computed.
bool computes_everything();
// Whether work is only counted, so that a rank can be timed without its peers.
bool only_counts();
void on_allocation(void* start, size_t bytes, void* stream);
void on_release(size_t bytes);

// Kernels that were compiled for a GPU cannot run here. Whoever launches some opens one of these first, and
// afterwards computes their results in another way.
class Substitution {
 public:
  Substitution();
  ~Substitution();
  bool is_needed() const { return is_needed_; }

  // Whether the work being issued is part of something whose results will be substituted.
  static bool is_under_way();
  static void launch(const char* kernel, void* stream);

 private:
  Substitution* outer_;
  bool is_needed_ = false;
};

// ---- memory.cpp

constexpr size_t kArenaBytes = size_t(1) << 42;  // addresses are never used twice
extern char* const arena;

inline bool is_on_device(const void* pointer) { return uintptr_t(pointer) - uintptr_t(arena) < kArenaBytes; }
void require_on_device(const void* pointer, const std::string& what);

// ---- streams.cpp

struct Access {
  const void* start;
  size_t bytes;
  bool writes;
};

struct Work {
  std::string name;
  std::vector<Access> accesses;
  std::function<void()> run;
};

using Completion = std::shared_future<void>;

// Runs on the calling thread, once the stream's earlier transfers are complete. A capture records it instead.
void run_on(void* stream, Work work);
// Runs on a thread of its own, after the stream's earlier transfers and after `last`, which it then replaces.
void transfer_on(void* stream, Work work, Completion* last);
// For work that finds out what it touches only as it runs.
void note_access(const Access& access);
// Refuses work that escapes this thread's capture.
void check_launch(void* stream);
bool is_capturing();
void synchronize_device();

}  // namespace simulator
