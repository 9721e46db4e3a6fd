// Runs a kernel's grid on one host thread. Where a kernel has barriers, each CUDA thread is a fiber.
//
// Blocks and warps go forwards and backwards in turn, so that a missing barrier shows as a wrong result.

#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

struct Dim { unsigned x, y; };
Dim threadIdx, blockIdx, blockDim;

namespace {
enum State { READY, AT_BARRIER, AT_SHUFFLE, DONE };
struct Fiber { jmp_buf place; bool started; State state; unsigned long long bits; unsigned distance; };
const unsigned LARGEST_BLOCK = 1024, WARP = 32, STACK = 1 << 17;

Fiber fibers[LARGEST_BLOCK], *running;
jmp_buf scheduler;
void (*kernel)(const long long*);
const long long* arguments;
bool backwards;

void wait_as(State state) {
  running->state = state;
  if (!_setjmp(running->place)) _longjmp(scheduler, 1);
}

void serve() {
  for (;;) {
    kernel(arguments);
    wait_as(DONE);
  }
}

void resume(unsigned thread) {
  running = &fibers[thread];
  threadIdx = {thread % blockDim.x, thread / blockDim.x};
  if (_setjmp(scheduler)) return;
  if (running->started) _longjmp(running->place, 1);
  running->started = true;
  ucontext_t context;  // only to get a stack: switching contexts this way would cost a system call each time
  getcontext(&context);
  context.uc_stack = {malloc(STACK), 0, STACK};
  makecontext(&context, serve, 0);
  setcontext(&context);
}

// Up to its next barrier or its end. False if only some of its threads reached a shuffle.
bool run_warp(unsigned first) {
  for (Fiber* warp = fibers + first;;) {
    unsigned shuffling = 0;
    for (unsigned lane = 0; lane < WARP; ++lane) {
      resume(first + (backwards ? WARP - 1 - lane : lane));
      shuffling += running->state == AT_SHUFFLE;
    }
    if (shuffling < WARP) return shuffling == 0;
    unsigned long long offered[WARP];
    for (unsigned lane = 0; lane < WARP; ++lane) offered[lane] = warp[lane].bits;
    for (unsigned lane = 0; lane < WARP; ++lane) warp[lane].bits = offered[lane ^ warp[lane].distance];
  }
}

bool run_block(unsigned threads) {
  for (;;) {
    for (unsigned first = 0; first < threads; first += WARP)
      if (!run_warp(backwards ? threads - WARP - first : first)) return false;
    unsigned done = 0;
    for (unsigned thread = 0; thread < threads; ++thread) done += fibers[thread].state == DONE;
    if (done) return done == threads;
  }
}
}  // namespace

void __syncthreads() { wait_as(AT_BARRIER); }

unsigned long long shuffle_bits(unsigned long long bits, unsigned distance) {
  running->bits = bits, running->distance = distance;
  wait_as(AT_SHUFFLE);
  return running->bits;
}

// False if threads that should meet did not.
extern "C" bool launch(void (*entry)(const long long*), const long long* values, unsigned blocks, unsigned x, unsigned y,
                       bool has_barriers) {
  kernel = entry, arguments = values, blockDim = {x, y};
  for (unsigned block = 0; block < blocks; ++block) {
    blockIdx = {blocks - 1 - block, 0}, backwards = !backwards;
    if (has_barriers && !run_block(x * y)) return false;
    for (unsigned thread = 0; !has_barriers && thread < x * y; ++thread) {
      threadIdx = {thread % x, thread / x};
      entry(values);
    }
  }
  return true;
}
