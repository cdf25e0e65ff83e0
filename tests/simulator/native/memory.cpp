// Device memory is one range of host addresses, which costs nothing until it is written.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "device.h"
#include "simulator.h"

namespace simulator {
namespace {

constexpr size_t kPageBytes = 2 << 20;
constexpr size_t kContextBytes = size_t(700) << 20;  // an estimate of what CUDA itself takes

struct Block {
  size_t bytes;
  int device;
};
using Blocks = std::map<const char*, Block>;

char* reserve_arena() {
  void* start =
      mmap(nullptr, kArenaBytes + kPageBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) fault("there are too few addresses for device memory; lift `ulimit -v`");
  madvise(start, kArenaBytes, MADV_DONTDUMP);
  return static_cast<char*>(start) + (kPageBytes - uintptr_t(start) % kPageBytes);
}

size_t unused = 0;  // the offset of the first address that was never given out
size_t used_bytes = kContextBytes;
std::mutex mutex;
Blocks& device_blocks = *new Blocks;
Blocks& pinned_blocks = *new Blocks;

const Block* block_at(const Blocks& blocks, const void* pointer) {
  std::lock_guard lock(mutex);
  auto after = blocks.upper_bound(static_cast<const char*>(pointer));
  if (after == blocks.begin()) return nullptr;
  const auto& [start, block] = *--after;
  return pointer < start + block.bytes ? &block : nullptr;
}

size_t whole_pages(size_t bytes) { return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes; }

bool is_skipped(size_t bytes, void* stream) {
  ++counts.launches;
  check_launch(stream);
  return !computes(bytes) || Substitution::is_under_way();
}

}  // namespace

char* const arena = reserve_arena();

void require_on_device(const void* pointer, const std::string& what) {
  if (!is_on_device(pointer)) fault(what + " is not in the GPU's memory");
}

}  // namespace simulator

using namespace simulator;

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  std::lock_guard lock(mutex);
  if (used_bytes + bytes > properties().totalGlobalMem) return fail_with(cudaErrorMemoryAllocation);
  char* start = arena + unused;
  if (mprotect(start, whole_pages(bytes), PROT_READ | PROT_WRITE))
    return fail_with(cudaErrorMemoryAllocation);
  *pointer = start;
  device_blocks[start] = {bytes, current_device()};
  used_bytes += bytes;
  unused += whole_pages(bytes) + kPageBytes;  // the gap stays out of bounds
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  if (!pointer) return cudaSuccess;
  synchronize_device();
  std::lock_guard lock(mutex);
  const size_t bytes = device_blocks.extract(static_cast<char*>(pointer)).mapped().bytes;
  used_bytes -= bytes;
  madvise(pointer, whole_pages(bytes), MADV_DONTNEED);
  mprotect(pointer, whole_pages(bytes), PROT_NONE);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  *total_bytes = properties().totalGlobalMem;
  *free_bytes = *total_bytes - used_bytes;
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* pointer, size_t bytes, unsigned) {
  std::lock_guard lock(mutex);
  pinned_blocks[static_cast<char*>(pointer)] = {bytes, current_device()};
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  std::lock_guard lock(mutex);
  pinned_blocks.erase(static_cast<char*>(pointer));
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned flags) {
  if (posix_memalign(pointer, 4096, bytes)) return fail_with(cudaErrorMemoryAllocation);
  return cudaHostRegister(*pointer, bytes, flags);
}

cudaError_t cudaFreeHost(void* pointer) {
  cudaHostUnregister(pointer);
  free(pointer);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  if (const Block* block = block_at(device_blocks, pointer)) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = block->device;
  } else if (block_at(pinned_blocks, pointer)) {
    attributes->type = cudaMemoryTypeHost;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  // What the host reads is copied even without values, or it would get what its own memory held.
  const bool is_for_host = !is_on_device(to);
  if (is_skipped(bytes, stream) && !is_for_host) return cudaSuccess;
  run_on(stream, {"a copy", {{from, bytes, false}, {to, bytes, true}}, [=] { memmove(to, from, bytes); }});
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* start, int value, size_t bytes, cudaStream_t stream) {
  if (is_skipped(bytes, stream)) return cudaSuccess;
  run_on(stream, {"a memset", {{start, bytes, true}}, [=] { memset(start, value, bytes); }});
  return cudaSuccess;
}

cudaError_t cudaMemset(void* start, int value, size_t bytes) {
  return cudaMemsetAsync(start, value, bytes, nullptr);
}

}  // extern "C"
