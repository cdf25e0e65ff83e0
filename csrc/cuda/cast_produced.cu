// Which kernels a cast launches that computes its values as it reads.
#include "cuda/cast_runs.cuh"
#include "cuda/cast_tile.cuh"
#include "cuda/cast_whole.cuh"
#include "cuda/outliers.cuh"

namespace fp8::cuda {
namespace {

template <class Fmt, class Args>
void cast_produced_as(Queue& queue, Args a) {
  const auto measure = [&] { queue.launch(measure_tile<Fmt, Args>, tile_count(a.x), kTileThreads, a); };
  if (a.guess) {
    if (a.phases & kTry) measure();
    if (!(a.phases & kSettle)) return;
    end_guess(queue, a);
  } else if (a.scaling == kPerBand || (a.scaling == kPerTensor && !a.given)) {
    queue.zero_scales(a.q);
    queue.zero_scales(a.qt);
    measure();
    if (a.scaling == kPerTensor) a.given = (a.q.data ? a.q : a.qt).scale;
  }
  queue.launch(cast_tile<Fmt, Args>, tile_count(a.x), kTileThreads, a);
}

template <class Args>
void cast_any_tiles(Queue& queue, const Args& a) {
  (a.q.data ? a.q : a.qt).dtype == kE4M3 ? cast_produced_as<E4M3>(queue, a) : cast_produced_as<E5M2>(queue, a);
}

}  // namespace

FP8_KERNEL(cast_produced)(const ProducedCastArgs& a, const Context& context) {
  Queue queue(context);
  if (a.scaling >= kPerRun)
    cast_runs(queue, a);
  else if (!cast_whole_tiles(queue, a))
    a.from.saved.data ? cast_any_tiles(queue, SavedCastArgs{a}) : cast_any_tiles(queue, a);
  append_outliers(queue, a);
  return queue.error();
}

}  // namespace fp8::cuda
