// How racecheck copes with what the host does. argv[1] picks a case.
#include <cstdio>
#include <thread>
#include <vector>

#include "../../memcheck/programs/cases.h"

// Each launch gives every element to another thread, so stale shadow would show as a race.
__global__ void rotate(int* data, int size, int* turn) {
  int index = (blockIdx.x * blockDim.x + threadIdx.x + *turn) % size;
  data[index] += 1;
}
__global__ void next_turn(int* turn) { *turn += 37; }
__global__ void collide(int* data, int is_same) {
  int rank = blockIdx.x * blockDim.x + threadIdx.x;
  data[rank / 2] = is_same ? 5 : rank;  // collide
}
__global__ void meet_often(int rounds, int* out) {
  __shared__ int row[2];
  for (int round = 0; round < rounds && blockIdx.x == 0; ++round) {
    row[(threadIdx.x + round) % blockDim.x] = round;
    __syncthreads();
  }
  if (threadIdx.x + blockIdx.x == 0) *out = row[0];
}
__global__ void out_of_step(int* out) {
  __shared__ int row[64];
  int round = threadIdx.x / 32;
  do {
    row[threadIdx.x] = 1;
    __syncthreads();
  } while (++round < 2);
  __syncthreads();
  out[threadIdx.x] = row[63 - threadIdx.x];
}
// Its blocks would need slots, if the launch had anything that could race.
__device__ __noinline__ void add_one(int* total) { atomicAdd(total, 1); }
__global__ void only_atomics(int* total) { add_one(total); }

void rounds(int count, cudaStream_t stream, int* data, int* turn) {
  for (int round = 0; round < count; ++round) {
    rotate<<<4, 64, 0, stream>>>(data, 256, turn);
    next_turn<<<1, 1, 0, stream>>>(turn);
  }
}

cudaStream_t new_stream() {
  cudaStream_t stream;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  return stream;
}

void launch_graph(cudaGraph_t graph, int times) {
  cudaGraphExec_t executable;
  cudaGraphInstantiate(&executable, graph);
  while (times--) cudaGraphLaunch(executable, 0);
}

cudaGraph_t chain(std::vector<cudaKernelNodeParams> launches) {
  cudaGraph_t graph;
  cudaGraphNode_t last = nullptr, node;
  cudaGraphCreate(&graph, 0);
  for (const cudaKernelNodeParams& launch : launches) cudaGraphAddKernelNode(&node, graph, &last, last != nullptr, &launch), last = node;
  return graph;
}

cudaGraphNode_t node_of(cudaGraph_t graph, void* kernel) {
  cudaGraphNode_t nodes[8];
  size_t count = 8;
  cudaGraphGetNodes(graph, nodes, &count);
  for (cudaKernelNodeParams launch; count--;)
    if (!cudaGraphKernelNodeGetParams(nodes[count], &launch) && launch.func == kernel) return nodes[count];
  return nullptr;
}

int main(int argc, char** argv) {
  constexpr int kLarge = 1 << 20;
  int *data = zeroed(kLarge), *turn = zeroed(1);
  cudaDeviceSynchronize();
  CASE(many_launches) rounds(400, 0, data, turn), collide<<<1, 2>>>(data, 0);
  CASE(threads) {
    std::vector<std::thread> threads;
    for (int index = 0; index < 4; ++index)
      threads.emplace_back([] {
        int *own = zeroed(256), *own_turn = zeroed(1);
        cudaStreamSynchronize(0);
        rounds(40, new_stream(), own, own_turn);
      });
    collide<<<1, 2>>>(data, 0);
    for (std::thread& thread : threads) thread.join();
  }
  CASE(captured) {
    cudaStream_t first = new_stream(), second = new_stream();
    cudaEvent_t event;
    cudaGraph_t graph;
    cudaEventCreate(&event);
    cudaStreamBeginCapture(first, cudaStreamCaptureModeGlobal);
    cudaEventRecord(event, first), cudaStreamWaitEvent(second, event);
    rounds(1, first, data, turn);
    collide<<<1, 2, 0, second>>>(data + 1024, 0);
    cudaEventRecord(event, second), cudaStreamWaitEvent(first, event);
    cudaStreamEndCapture(first, &graph);
    launch_graph(graph, 100);
  }
  CASE(failed_launch) {
    collide<<<1, 64, 100 << 10>>>(data, 0);
    printf("%s\n", cudaGetErrorName(cudaGetLastError()));
    collide<<<1, 2>>>(data, 0);
  }
  CASE(reset) {
    collide<<<1, 6>>>(data, 0);
    cudaDeviceReset();
    collide<<<1, 8>>>(zeroed(4), 0);
  }
  CASE(million) collide<<<2 * kLarge / 256, 256>>>(data, 0);
  CASE(nothing_to_check) only_atomics<<<20000, 32>>>(turn), collide<<<1, 2>>>(data, 0);
  CASE(same_value) collide<<<1, 2>>>(data, 1);
  CASE(same_then_different) collide<<<1, 2>>>(data, 1), collide<<<1, 2>>>(data, 0);
  int is_same = 0, size = 256, *far = data + 1024;
  void *arguments[] = {&far, &is_same}, *to_rotate[] = {&data, &size, &turn}, *to_turn[] = {&turn};
  cudaKernelNodeParams colliding{reinterpret_cast<void*>(collide), 1, 2, 0, arguments, nullptr};
  CASE(by_hand)
  launch_graph(chain({{reinterpret_cast<void*>(rotate), 4, 64, 0, to_rotate, nullptr}, {reinterpret_cast<void*>(next_turn), 1, 1, 0, to_turn, nullptr}, colliding}), 3);
  CASE(twice_by_hand) launch_graph(chain({colliding, colliding}), 1);
  CASE(changed_node) {
    cudaStream_t stream = new_stream();
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    collide<<<1, 1, 0, stream>>>(turn, 0);
    cudaStreamEndCapture(stream, &graph);
    cudaGraphInstantiate(&executable, graph);
    cudaGraphLaunch(executable, stream);
    cudaGraphExecKernelNodeSetParams(executable, node_of(graph, colliding.func), &colliding);
    cudaGraphLaunch(executable, stream), cudaGraphLaunch(executable, stream);
  }
  CASE(out_of_step) out_of_step<<<1, 64>>>(data);
  CASE(meet_often) meet_often<<<1, 2>>>(70000, data);
  CASE(meet_too_often) meet_often<<<1 << 20, 2>>>(1 << 20, data);
  return cudaDeviceSynchronize();
}
