// Streams and events. Kernels run at once, in the host's order, and races.cpp checks that a GPU would have
// had to keep that order. Only transfers run beside the host, since they must wait for other ranks.
#include "streams.h"

#include <algorithm>
#include <mutex>
#include <thread>
#include <utility>

namespace simulator {
namespace {

using Lock = std::lock_guard<std::recursive_mutex>;

// A query that succeeded would order all later work after its event, and so hide races by chance. So the GPU
// seems as slow as it may be: an event that the host has not waited for is complete only after this long.
constexpr std::chrono::seconds kLag{2};

// The lock is never held while work runs or is awaited: work may need Python's lock.
auto& mutex = *new std::recursive_mutex;
auto& streams = *new std::vector<cudaStream_t>;
Clock& host_clock = *new Clock;  // what the host has waited for

struct Running {
  cudaStream_t stream;
  const std::string* name;
};
thread_local Running running;

bool is_complete(const Completion& transfer) {
  return transfer.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void drop_complete(std::vector<Completion>& transfers) {
  transfers.erase(std::remove_if(transfers.begin(), transfers.end(), is_complete), transfers.end());
}

void await(const std::vector<Completion>& transfers) {
  for (const Completion& transfer : transfers) transfer.wait();
}

// Returns the transfers that must be complete before the work may run.
std::vector<Completion> issue(cudaStream_t stream, const Work& work) {
  Lock lock(mutex);
  Position& position = stream->position;
  if (is_exact()) {
    merge(position.clock, host_clock);
    ++position.clock[stream->number];
    for (const Access& access : work.accesses)
      check_access(stream->number, position.clock, work.name, access);
  }
  drop_complete(position.transfers);
  return position.transfers;
}

void host_has_seen(const Clock& clock) {
  Lock lock(mutex);
  merge(host_clock, clock);
  forget_accesses(host_clock);
}

void host_waits_for(const Position& position) {
  if (is_capturing()) fault("the host waits for the GPU during a capture");
  await(position.transfers);
  host_has_seen(position.clock);
}

Position position_of(cudaEvent_t event) {
  Lock lock(mutex);
  if (event->capture) fault("the host asks for an event that was recorded in a capture");
  return event->position;
}

}  // namespace

cudaStream_t new_stream(int priority) {
  Lock lock(mutex);
  streams.push_back(new CUstream_st{int(streams.size()), priority, {}});
  return streams.back();
}

cudaStream_t stream_of(void* handle) {
  static const cudaStream_t default_stream = new_stream(0);
  const bool is_default = !handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
  return is_default ? default_stream : static_cast<cudaStream_t>(handle);
}

Position position_of(cudaStream_t stream) {
  Lock lock(mutex);
  drop_complete(stream->position.transfers);
  return stream->position;
}

void wait_for(cudaStream_t stream, const Position& position) {
  Lock lock(mutex);
  merge(stream->position.clock, position.clock);
  auto& transfers = stream->position.transfers;
  transfers.insert(transfers.end(), position.transfers.begin(), position.transfers.end());
  drop_complete(transfers);
}

void run_on(void* handle, Work work) {
  const cudaStream_t stream = stream_of(handle);
  if (stream->capture) return capture_step(stream, [work](cudaStream_t lane) { run_on(lane, work); });
  await(issue(stream, work));
  const Running outer = std::exchange(running, {stream, &work.name});
  work.run();
  running = outer;
}

void transfer_on(void* handle, Work work, Completion* last) {
  const cudaStream_t stream = stream_of(handle);
  if (stream->capture) return capture_step(stream, [=](cudaStream_t lane) { transfer_on(lane, work, last); });
  Lock lock(mutex);
  std::vector<Completion> earlier = issue(stream, work);
  if (last->valid()) earlier.push_back(*last);
  std::promise<void> done;
  *last = done.get_future().share();
  stream->position.transfers = {*last};
  std::thread([earlier, run = std::move(work.run), done = std::move(done)]() mutable {
    await(earlier);
    run();
    done.set_value();
  }).detach();
}

void note_access(const Access& access) {
  Lock lock(mutex);
  if (is_exact()) check_access(running.stream->number, running.stream->position.clock, *running.name, access);
}

void synchronize_device() {
  CUstream_st all{};
  {
    Lock lock(mutex);
    for (const cudaStream_t stream : streams) wait_for(&all, stream->position);
  }
  host_waits_for(all.position);
}

}  // namespace simulator

using namespace simulator;

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  stream_of(nullptr);  // which is number 0
  *stream = new_stream(priority);
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithPriority(stream, 0, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = stream_of(stream)->priority;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  ++counts.syncs;
  host_waits_for(position_of(stream_of(stream)));
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const Position position = position_of(stream_of(stream));
  if (!position.transfers.empty()) return cudaErrorNotReady;
  host_has_seen(position.clock);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  ++counts.syncs;
  synchronize_device();
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  Lock lock(mutex);
  ++counts.events;
  const cudaStream_t stream = stream_of(handle);
  if (stream->capture)
    capture_record(event, stream);
  else
    *event = {position_of(stream), std::chrono::steady_clock::now()};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  Lock lock(mutex);
  const cudaStream_t stream = stream_of(handle);
  if (stream->capture || event->capture)
    capture_wait(stream, event);
  else
    wait_for(stream, event->position);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Lock lock(mutex);
  const Position position = position_of(event);
  const bool is_recent = std::chrono::steady_clock::now() - event->recorded < kLag;
  if (is_recent && !covers(host_clock, position.clock)) return cudaErrorNotReady;
  if (!std::all_of(position.transfers.begin(), position.transfers.end(), is_complete))
    return cudaErrorNotReady;
  host_has_seen(position.clock);
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  ++counts.syncs;
  host_waits_for(position_of(event));
  return cudaSuccess;
}

// The host's time between the two records. It says nothing about a GPU.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = std::chrono::duration<float, std::milli>(end->recorded - start->recorded).count();
  return cudaSuccess;
}

}  // extern "C"
