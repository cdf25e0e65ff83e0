// Streams and events, for streams.cpp and graphs.cpp. CUDA's headers leave these two structs to the runtime.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>

#include "races.h"

namespace simulator {

// A place in a stream's order: all the work that comes before it.
struct Position {
  Clock clock;
  std::vector<Completion> transfers;  // those that may be incomplete
};

struct Capture;

}  // namespace simulator

struct CUstream_st {
  int number;
  int priority;
  simulator::Position position;
  simulator::Capture* capture = nullptr;
};

struct CUevent_st {
  simulator::Position position;
  std::chrono::steady_clock::time_point recorded;
  simulator::Capture* capture = nullptr;
  int mark = 0;  // within that capture
};

namespace simulator {

// streams.cpp
cudaStream_t stream_of(void* handle);
cudaStream_t new_stream(int priority);
Position position_of(cudaStream_t stream);
void wait_for(cudaStream_t stream, const Position& position);

// graphs.cpp. A step is replayed on the stream that then stands for the captured one.
void capture_step(cudaStream_t stream, std::function<void(cudaStream_t)> step);
void capture_record(cudaEvent_t event, cudaStream_t stream);
void capture_wait(cudaStream_t stream, cudaEvent_t event);

}  // namespace simulator
