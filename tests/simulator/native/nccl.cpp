// NCCL. Every operation is a set of messages between the ranks, and at most a reduction of those that
// arrived.
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <nccl.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <random>
#include <set>
#include <utility>

#include "channels.h"
#include "simulator.h"

using namespace simulator;

struct ncclComm {
  std::string name;
  int size;
  int rank;
  Channels channels;
  Completion last;      // a communicator's operations keep their order, whatever their streams
  std::set<int> peers;  // to which it has sent point to point
  int splits = 0;

  ncclComm(const std::string& name, int size, int rank)
      : name(name), size(size), rank(rank), channels(name, rank) {}
};

namespace {

struct Part {
  int peer;
  char* data;
};

// Sends and receives parts of `bytes` each. With a `total`, what arrives is reduced into that instead.
struct Operation {
  ncclComm_t comm;
  cudaStream_t stream;
  std::string label;
  bool is_collective;
  size_t bytes;
  ncclDataType_t type;
  std::vector<Part> sends = {};
  std::vector<Part> receives = {};
  char* total = nullptr;
  ncclRedOp_t reduction = ncclSum;
};

thread_local int group_depth = 0;
thread_local std::vector<Operation> group;

// Calls `function` with a zero of the type.
template <class Function>
auto with_type(ncclDataType_t type, Function function) {
  switch (type) {
    case ncclInt8:
      return function(int8_t{});
    case ncclInt32:
      return function(int32_t{});
    case ncclUint32:
      return function(uint32_t{});
    case ncclInt64:
      return function(int64_t{});
    case ncclUint64:
      return function(uint64_t{});
    case ncclFloat16:
      return function(c10::Half{});
    case ncclBfloat16:
      return function(c10::BFloat16{});
    case ncclFloat32:
      return function(float{});
    case ncclFloat64:
      return function(double{});
    default:
      return function(uint8_t{});
  }
}

// In the order of the ranks, rounding after each as a ring does.
template <class Value>
void reduce(const Operation& operation, const Value* parts) {
  const size_t count = operation.bytes / sizeof(Value);
  const int members = operation.comm->size;
  for (size_t i = 0; i < count; ++i) {
    Value total = parts[i];
    for (int member = 1; member < members; ++member) {
      const Value value = parts[member * count + i];
      switch (operation.reduction) {
        case ncclMax:
          total = value > total ? value : total;
          break;
        case ncclMin:
          total = value < total ? value : total;
          break;
        case ncclProd:
          total = Value(total * value);
          break;
        default:
          total = Value(total + value);
      }
    }
    reinterpret_cast<Value*>(operation.total)[i] =
        operation.reduction == ncclAvg ? Value(total / members) : total;
  }
}

void carry_out(ncclComm_t comm, const std::vector<Operation>& operations) {
  std::vector<Message> sends, receives;
  std::vector<std::vector<char>> arrived;  // kept apart until all is sent, since an operation may be in place
  for (const Operation& operation : operations) {
    char* next = arrived.emplace_back(operation.receives.size() * operation.bytes).data();
    for (const Part& part : operation.sends)
      sends.push_back({{part.peer, operation.is_collective}, operation.label, part.data, operation.bytes});
    for (const Part& part : operation.receives) {
      receives.push_back({{part.peer, operation.is_collective}, operation.label, next, operation.bytes});
      next += operation.bytes;
    }
  }
  comm->channels.exchange(sends, receives);
  for (size_t i = 0; i < operations.size(); ++i) {
    const Operation& operation = operations[i];
    const char* parts = arrived[i].data();
    if (operation.total) {
      with_type(operation.type,
                [&](auto zero) { reduce(operation, reinterpret_cast<const decltype(zero)*>(parts)); });
      continue;
    }
    for (const Part& part : operation.receives)
      memcpy(part.data, std::exchange(parts, parts + operation.bytes), operation.bytes);
  }
}

// Those of one communicator and stream.
void launch(const std::vector<Operation>& operations) {
  const ncclComm_t comm = operations.front().comm;
  const cudaStream_t stream = operations.front().stream;
  int priority;
  cudaStreamGetPriority(stream, &priority);
  counts.transfer_priority = priority;
  ++counts.transfers;
  check_launch(stream);

  Work work{"NCCL's " + operations.front().label, {}, {}};
  std::vector<Operation> delivered;
  std::vector<Route> outgoing, incoming;
  for (const Operation& operation : operations) {
    if (!delivers(operation.bytes)) continue;
    delivered.push_back(operation);
    for (const Part& part : operation.sends) {
      outgoing.push_back({part.peer, operation.is_collective});
      work.accesses.push_back({part.data, operation.bytes, false});
    }
    for (const Part& part : operation.receives) {
      incoming.push_back({part.peer, operation.is_collective});
      work.accesses.push_back({operation.total ? operation.total : part.data, operation.bytes, true});
    }
  }
  if (delivered.empty()) return;
  for (const Access& access : work.accesses)
    if (access.bytes) require_on_device(access.start, "a buffer of " + work.name);
  comm->channels.connect(outgoing, incoming);
  work.run = [comm, delivered] { carry_out(comm, delivered); };
  transfer_on(stream, work, &comm->last);
}

ncclResult_t enqueue(Operation operation) {
  group.push_back(std::move(operation));
  ncclGroupStart();
  return ncclGroupEnd();
}

Operation describe(const char* name, size_t count, ncclDataType_t type, ncclComm_t comm,
                   cudaStream_t stream) {
  const size_t bytes = count * with_type(type, [](auto zero) { return sizeof zero; });
  const std::string label =
      name + (" of " + std::to_string(count)) + " values of type " + std::to_string(type);
  return {comm, stream, label, true, bytes, type};
}

// One part for each member: the same, or with a `step` one after the other.
std::vector<Part> for_all(ncclComm_t comm, const void* data, size_t step) {
  std::vector<Part> parts;
  for (int peer = 0; peer < comm->size; ++peer) parts.push_back({peer, (char*)data + peer * step});
  return parts;
}

void reduce_into(Operation& operation, void* total, ncclRedOp_t reduction) {
  if (reduction > ncclAvg) fault("only NCCL's own reductions are simulated");
  operation.label += ", op " + std::to_string(reduction);
  operation.receives = for_all(operation.comm, nullptr, 0);
  operation.total = static_cast<char*>(total);
  operation.reduction = reduction;
}

// Each member's `own`, exchanged by the hosts.
template <class Value>
std::vector<Value> meet(ncclComm_t comm, const std::string& label, Value own) {
  std::vector<Value> all(comm->size);
  std::vector<Route> routes;
  for (int peer = 0; peer < comm->size; ++peer) routes.push_back({peer, true});
  comm->channels.connect(routes, routes);
  Operation gather{comm, nullptr, label, true, sizeof own, ncclUint8};
  gather.sends = for_all(comm, &own, 0);
  gather.receives = for_all(comm, all.data(), sizeof own);
  if (comm->last.valid()) comm->last.wait();
  carry_out(comm, {gather});
  return all;
}

ncclComm_t new_communicator(const std::string& name, int size, int rank) {
  if (is_capturing()) fault("a communicator is made during a capture");
  const ncclComm_t comm = new ncclComm(name, size, rank);
  if (!only_counts()) meet(comm, "its start", size);
  return comm;
}

template <class Value>
ncclResult_t give(Value* result, Value value) {
  *result = value;
  return ncclSuccess;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  snprintf(id->internal, sizeof id->internal, "simulated-nccl-%08x%08x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return give(comm, new_communicator(id.internal, size, rank));
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return ncclCommInitRank(comm, size, id, rank);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int, ncclUniqueId* ids,
                                      ncclConfig_t*) {
  return ncclCommInitRank(comm, size, ids[0], rank);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* comm, ncclConfig_t*) {
  struct Wish {
    int color;
    int key;
    int rank;
  };
  const std::string name =
      parent->name + "." + std::to_string(parent->splits++) + ":" + std::to_string(color);
  int size = 0, rank = 0;
  for (const Wish& other : meet(parent, "a split", Wish{color, key, parent->rank})) {
    size += other.color == color;
    rank += other.color == color && std::pair(other.key, other.rank) < std::pair(key, parent->rank);
  }
  return give(comm, color == NCCL_SPLIT_NOCOLOR ? nullptr : new_communicator(name, size, rank));
}

ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }

// The struct is kept, since a graph's steps may still point to it.
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm->last.valid()) comm->last.wait();
  comm->channels.close();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->channels.abort();
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return give(error, ncclSuccess); }
ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) { return give(size, comm->size); }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) { return give(rank, comm->rank); }

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (--group_depth) return ncclSuccess;
  for (std::vector<Operation> left = std::exchange(group, {}); !left.empty();) {
    const auto first = std::pair(left.front().comm, left.front().stream);
    const auto rest = std::stable_partition(left.begin(), left.end(), [&](const Operation& operation) {
      return std::pair(operation.comm, operation.stream) == first;
    });
    launch({left.begin(), rest});
    left.erase(left.begin(), rest);
  }
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  Operation operation = describe("all-reduce", count, type, comm, stream);
  operation.sends = for_all(comm, in, 0);
  reduce_into(operation, out, reduction);
  return enqueue(std::move(operation));
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  Operation operation = describe("reduce-scatter", count, type, comm, stream);
  operation.sends = for_all(comm, in, operation.bytes);
  reduce_into(operation, out, reduction);
  return enqueue(std::move(operation));
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  Operation operation = describe("reduce", count, type, comm, stream);
  operation.sends = {{root, (char*)in}};
  reduce_into(operation, out, reduction);
  if (comm->rank != root) {
    operation.receives.clear();
    operation.total = nullptr;
  }
  return enqueue(std::move(operation));
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  Operation operation = describe("all-gather", count, type, comm, stream);
  operation.sends = for_all(comm, in, 0);
  operation.receives = for_all(comm, out, operation.bytes);
  return enqueue(std::move(operation));
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  Operation operation = describe("all-to-all", count, type, comm, stream);
  operation.sends = for_all(comm, in, operation.bytes);
  operation.receives = for_all(comm, out, operation.bytes);
  return enqueue(std::move(operation));
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  Operation operation = describe("broadcast", count, type, comm, stream);
  if (comm->rank == root) operation.sends = for_all(comm, in, 0);
  operation.receives = {{root, static_cast<char*>(out)}};
  return enqueue(std::move(operation));
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  if (peer != comm->rank) counts.connections += comm->peers.insert(peer).second;
  Operation operation = describe("message", count, type, comm, stream);
  operation.is_collective = false;
  operation.sends = {{peer, (char*)in}};
  return enqueue(std::move(operation));
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  Operation operation = describe("message", count, type, comm, stream);
  operation.is_collective = false;
  operation.receives = {{peer, static_cast<char*>(out)}};
  return enqueue(std::move(operation));
}

}  // extern "C"
