// CUDA graphs. A capture records work and the waits between its streams; a launch issues all of that again.
#include <algorithm>
#include <utility>

#include "streams.h"

namespace simulator {

struct Replay {
  std::vector<cudaStream_t> lanes;  // what stands for each captured stream
  std::vector<Position> marks;      // what stands for each captured event
};

using Steps = std::vector<std::function<void(Replay&)>>;

struct Capture {
  unsigned long long id;
  std::vector<cudaStream_t> streams;  // the first began it
  std::vector<Clock> clocks;          // of those streams, to find one that is never joined
  std::vector<Clock> marks;
  Steps steps;
};

namespace {

thread_local Capture* own_capture = nullptr;

int lane_of(cudaStream_t stream) {
  const auto& streams = stream->capture->streams;
  return int(std::find(streams.begin(), streams.end(), stream) - streams.begin());
}

void join(Capture* capture, cudaStream_t stream) {
  if (stream == stream_of(nullptr)) fault("the default stream cannot be captured");
  stream->capture = capture;
  capture->streams.push_back(stream);
  capture->clocks.emplace_back();
}

cudaStream_t side_lane(size_t index) {
  static std::vector<cudaStream_t> lanes;
  while (lanes.size() <= index) lanes.push_back(new_stream(0));
  return lanes[index];
}

}  // namespace

bool is_capturing() { return own_capture; }

void check_launch(void* stream) {
  if (own_capture && !stream_of(stream)->capture)
    fault("during a capture, work goes to a stream that is not captured, and no replay would repeat it");
}

void capture_step(cudaStream_t stream, std::function<void(cudaStream_t)> step) {
  const int lane = lane_of(stream);
  ++stream->capture->clocks[lane][lane];
  stream->capture->steps.push_back([=](Replay& replay) { step(replay.lanes[lane]); });
}

void capture_record(cudaEvent_t event, cudaStream_t stream) {
  Capture* capture = stream->capture;
  const int lane = lane_of(stream);
  event->capture = capture;
  event->mark = int(capture->marks.size());
  capture->marks.push_back(capture->clocks[lane]);
  capture->steps.push_back([=](Replay& replay) { replay.marks.push_back(position_of(replay.lanes[lane])); });
}

void capture_wait(cudaStream_t stream, cudaEvent_t event) {
  Capture* capture = event->capture;
  if (!capture || (stream->capture && stream->capture != capture))
    fault("a captured stream waits for work outside its capture");
  if (capture->streams.front()->capture != capture)
    fault("a stream waits for an event of a finished capture");
  if (!stream->capture) join(capture, stream);
  const int lane = lane_of(stream), mark = event->mark;
  merge(capture->clocks[lane], capture->marks[mark]);
  capture->steps.push_back([=](Replay& replay) { wait_for(replay.lanes[lane], replay.marks[mark]); });
}

}  // namespace simulator

using namespace simulator;

// A graph, and its executable form, are both the finished capture. Events may still point to it, so it is
// kept.
extern "C" {

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  static unsigned long long captures;
  own_capture = new Capture{++captures, {}, {}, {}, {}};
  join(own_capture, stream_of(stream));
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  Capture* capture = stream_of(stream)->capture;
  for (const Clock& clock : capture->clocks)
    if (!covers(capture->clocks.front(), clock)) fault("a capture ends with work that it has not waited for");
  for (const cudaStream_t member : capture->streams) member->capture = nullptr;
  own_capture = nullptr;
  *graph = reinterpret_cast<cudaGraph_t>(capture);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = stream_of(stream)->capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  Capture* capture = stream_of(stream)->capture;
  if (id) *id = capture ? capture->id : 0;
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(capture);
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  thread_local cudaStreamCaptureMode current = cudaStreamCaptureModeGlobal;
  std::swap(*mode, current);
  return cudaSuccess;
}

// torch warns of an empty graph, and with --no-values one has no steps.
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = reinterpret_cast<Capture*>(graph)->steps.size() + !is_exact();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  reinterpret_cast<Capture*>(executable)->steps.clear();
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  ++counts.graph_launches;
  if (only_counts()) return cudaSuccess;
  const Capture* capture = reinterpret_cast<Capture*>(executable);
  Replay replay{{stream_of(stream)}, {}};
  while (replay.lanes.size() < capture->streams.size())
    replay.lanes.push_back(side_lane(replay.lanes.size()));
  for (const auto& step : capture->steps) step(replay);
  return cudaSuccess;
}

}  // extern "C"
