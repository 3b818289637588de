// Streams and events. Work runs only when something waits for it, so a missing wait shows.

#include <deque>
#include <memory>
#include <utility>

#include "runtime.h"

struct Stream {
  int gpu;
  bool is_blocking;  // Such a stream and the default one wait for each other's earlier work.
  std::deque<std::function<void()>> work;
  u64 done = 0;
  u32 polls = 0;
  Error fault;
};

// A place in a stream's work.
struct Mark {
  std::shared_ptr<Stream> stream;
  u64 position;
};

struct CUstream_st { std::shared_ptr<Stream> stream; };

struct CUevent_st {
  int gpu;
  bool is_timed;
  Mark mark;  // It has no stream until the event is recorded.
  std::shared_ptr<u64> instructions;
};

static std::shared_ptr<Stream> default_streams[MAX_GPUS];
static std::vector<cudaStream_t> created_streams;

static const std::shared_ptr<Stream>& stream_of(cudaStream_t handle) {
  require(handle != cudaStreamPerThread, cudaErrorNotSupported, "there is no per-thread stream");
  if (handle && handle != cudaStreamLegacy) return handle->stream;
  auto& stream = default_streams[current_gpu];
  if (!stream) stream.reset(new Stream{current_gpu, true});
  return stream;
}

static std::vector<std::shared_ptr<Stream>> streams_on(int gpu) {
  std::vector<std::shared_ptr<Stream>> streams;
  if (default_streams[gpu]) streams.push_back(default_streams[gpu]);
  for (const auto handle : created_streams)
    if (handle->stream->gpu == gpu) streams.push_back(handle->stream);
  return streams;
}

static Mark end_of(const std::shared_ptr<Stream>& stream) {
  return {stream, stream->done + stream->work.size()};
}

static bool is_reached(const Mark& mark) {
  return !mark.stream || mark.stream->done >= mark.position;
}

static void run_until(const Mark& mark) {
  while (!is_reached(mark)) {
    Stream& stream = *mark.stream;
    try {
      stream.work.front()();
    } catch (const Error& failure) {
      if (!stream.fault.status) stream.fault = failure;
    }
    stream.work.pop_front();
    stream.done++;
  }
}

static void wait_for(const Mark& mark) {
  run_until(mark);
  if (mark.stream && mark.stream->fault.status) throw std::exchange(mark.stream->fault, {});
}

static void follow(Stream& stream, const Mark& mark) {
  if (!is_reached(mark)) stream.work.push_back([mark] { wait_for(mark); });
}

void enqueue(cudaStream_t handle, std::function<void()> work) {
  const auto& stream = stream_of(handle);
  const auto& default_stream = default_streams[stream->gpu];
  if (stream == default_stream) {
    for (const auto& other : streams_on(stream->gpu))
      if (other != stream && other->is_blocking) follow(*stream, end_of(other));
  } else if (stream->is_blocking && default_stream) {
    follow(*stream, end_of(default_stream));
  }
  stream->work.push_back(std::move(work));
}

void wait_for(cudaStream_t handle) {
  enqueue(handle, [] {});  // Enqueuing adds the implicit waits for other streams.
  wait_for(end_of(stream_of(handle)));
}

void finish_gpu(int gpu) {
  for (const auto& stream : streams_on(gpu)) run_until(end_of(stream));
}

int gpu_of(cudaStream_t handle) { return stream_of(handle)->gpu; }

// Keeps the work that one test left behind from failing the next.
extern "C" void forget_faults() {
  call([] {
    for (int gpu = 0; gpu < MAX_GPUS; gpu++) {
      finish_gpu(gpu);
      for (const auto& stream : streams_on(gpu)) stream->fault = {};
    }
  });
}

// Only every 1000th poll runs the work. So a polling loop ends, but a few polls cannot hide
// a missing wait.
static cudaError_t poll(const Mark& mark) {
  constexpr u32 PATIENCE = 1000;
  if (!is_reached(mark) && ++mark.stream->polls % PATIENCE) return cudaErrorNotReady;
  run_until(mark);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  return call([] {
    for (const auto& stream : streams_on(current_gpu)) wait_for(end_of(stream));
  });
}

// Streams

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
  return call([&] {
    *handle = new CUstream_st;
    (*handle)->stream.reset(new Stream{current_gpu, !(flags & cudaStreamNonBlocking)});
    created_streams.push_back(*handle);
  });
}

cudaError_t cudaStreamCreate(cudaStream_t* handle) { return cudaStreamCreateWithFlags(handle, 0); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned flags, int) {
  return cudaStreamCreateWithFlags(handle, flags);
}

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
  return call([&] {
    run_until(end_of(handle->stream));
    std::erase(created_streams, handle);
    delete handle;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  return call([&] { wait_for(handle); });
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  cudaError_t state;
  const cudaError_t status = call([&] { state = poll(end_of(stream_of(handle))); });
  return status ? status : state;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
  return call([&] { follow(*stream_of(handle), event->mark); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return call([&] { *status = cudaStreamCaptureStatusNone; });
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return call([&] { *event = new CUevent_st{current_gpu, !(flags & cudaEventDisableTiming)}; });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return call([&] { delete event; });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  return call([&] {
    require(event->gpu == gpu_of(handle), cudaErrorInvalidResourceHandle,
            "the event and the stream are on different GPUs");
    event->instructions.reset(new u64);
    enqueue(handle, [count = event->instructions] { *count = running.instructions; });
    event->mark = end_of(stream_of(handle));
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return call([&] { wait_for(event->mark); });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const std::lock_guard lock(one_call_at_a_time);
  return poll(event->mark);
}

// Each instruction of each thread takes a nanosecond, and nothing else takes time.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return call([&] {
    for (const cudaEvent_t event : {start, end}) {
      require(event->is_timed && event->mark.stream, cudaErrorInvalidResourceHandle,
              "the event has no timing, or was not recorded");
      require(is_reached(event->mark), cudaErrorNotReady, "nothing has waited for the event");
    }
    *milliseconds = s64(*end->instructions - *start->instructions) / 1e6;
  });
}
