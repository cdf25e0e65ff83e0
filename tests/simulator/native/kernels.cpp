// The `cuda` variant of the project's kernel library. Each kernel's CUDA source runs in the emulator, and the
// compiler reports every access of it. A large call goes to the CPU kernels instead, which give the same
// results.
#include <algorithm>
#include <cstdlib>
#include <mutex>

#include "common/api.h"
#include "emulator/cuda_runtime.h"
#include "simulator.h"

using namespace simulator;

namespace {

// ---- What a kernel touches

// The addresses that were read, or written, from one of the kernel's pointers up to the next.
struct Range {
  uintptr_t first = UINTPTR_MAX;
  uintptr_t end = 0;
};

struct Buffer {
  uintptr_t pointer;
  Range ranges[2];  // read and written
};

std::vector<Buffer> buffers;  // of the running kernel, by address

// Those of the words of a kernel's arguments that point to the GPU's memory.
std::vector<uintptr_t> pointers_in(const std::vector<uint4>& args) {
  const auto* words = reinterpret_cast<const uintptr_t*>(args.data());
  std::vector<uintptr_t> pointers;
  std::copy_if(words, words + 2 * args.size(), std::back_inserter(pointers),
               [](uintptr_t word) { return is_on_device(reinterpret_cast<void*>(word)); });
  std::sort(pointers.begin(), pointers.end());
  return pointers;
}

inline void touch(const void* start, size_t bytes, bool writes) {
  if (!is_on_device(start) || buffers.empty()) return;
  const auto address = uintptr_t(start);
  Buffer* buffer = &buffers.back();
  while (buffer->pointer > address && buffer != buffers.data()) --buffer;
  Range& range = buffer->ranges[writes];
  range.first = std::min(range.first, address);
  range.end = std::max(range.end, address + bytes);
}

void emulate(Grid grid, std::vector<uint4> args) {
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  for (const uintptr_t pointer : pointers_in(args)) buffers.push_back({pointer, {}});
  grid.args = args.data();
  emulate_grid(grid);
  for (const Buffer& buffer : buffers)
    for (const bool writes : {false, true})
      if (const Range& range = buffer.ranges[writes]; range.end)
        note_access({reinterpret_cast<void*>(range.first), range.end - range.first, writes});
  buffers.clear();
}

// ---- One call of a kernel

using Function = const char*(const void* args, const fp8::Context& context);

// What the CUDA source's host code has asked for.
struct Call {
  const char* name;
  std::vector<Work> launches;
  std::vector<Access> starts;  // of its buffers, which is all that is known of a CPU kernel's accesses
  int64_t threads = 0;
};
thread_local Call call;

int64_t most_emulated_threads() {
  static const char* given = getenv("SIMULATED_GPU_EMULATED_THREADS");
  return given ? atoll(given) : 1 << 14;
}

const char* run(const char* name, Function* on_gpu, Function* on_cpu, const void* args,
                const fp8::Context& context) {
  check_launch(context.stream);
  call = {name, {}, {}};
  if (const char* error = on_gpu(args, context)) return error;
  // A graph would outlive `args`.
  if (call.threads <= most_emulated_threads() || is_capturing()) {
    for (Work& launch : call.launches) run_on(context.stream, std::move(launch));
    return nullptr;
  }
  const char* error = nullptr;
  run_on(context.stream, {name, call.starts, [&] { error = on_cpu(args, {nullptr, 1, nullptr, 0}); }});
  return error;
}

}  // namespace

void enqueue_grid(const Grid& grid) {
  ++counts.launches;
  if (!computes_everything()) return;
  std::vector<uint4> args((grid.args_bytes + sizeof(uint4) - 1) / sizeof(uint4));
  memcpy(args.data(), grid.args, grid.args_bytes);
  for (const uintptr_t pointer : pointers_in(args))
    call.starts.push_back({reinterpret_cast<void*>(pointer), 1, false});
  call.threads = std::max(call.threads, int64_t(grid.blocks) * grid.threads);
  call.launches.push_back({call.name, {}, [grid, args] { emulate(grid, args); }});
}

void enqueue_memset(void* start, int byte, size_t bytes) {
  ++counts.launches;
  if (!computes_everything()) return;
  call.launches.push_back({call.name, {{start, bytes, true}}, [=] { memset(start, byte, bytes); }});
}

extern "C" {

#ifdef __x86_64__
#define ON_CPU(name) fp8_avx2_##name
#else
#define ON_CPU(name) fp8_portable_##name
#endif

#define KERNEL(name)                                                                                \
  Function fp8_emulated_##name, ON_CPU(name);                                                       \
  __attribute__((visibility("default"))) const char* fp8_cuda_##name(const void* args,              \
                                                                     const fp8::Context& context) { \
    return run("the kernel " #name, fp8_emulated_##name, ON_CPU(name), args, context);              \
  }
#include "kernel_names.h"

// What -fsanitize=thread has the kernels call. Its own runtime is not linked.
#define ACCESSES(bytes)                                                          \
  void __tsan_read##bytes(void* start) { touch(start, bytes, false); }           \
  void __tsan_write##bytes(void* start) { touch(start, bytes, true); }           \
  void __tsan_unaligned_read##bytes(void* start) { touch(start, bytes, false); } \
  void __tsan_unaligned_write##bytes(void* start) { touch(start, bytes, true); }
ACCESSES(1)
ACCESSES(2)
ACCESSES(4)
ACCESSES(8)
ACCESSES(16)
void __tsan_read_range(void* start, size_t bytes) { touch(start, bytes, false); }
void __tsan_write_range(void* start, size_t bytes) { touch(start, bytes, true); }
void __tsan_init() {}

}  // extern "C"
