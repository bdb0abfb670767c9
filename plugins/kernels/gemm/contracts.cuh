// What the main loops call on a loader and on an epilogue. Every launch checks both at compile time.
#pragma once

#include <type_traits>
#include <utility>

#include "kernels/gemm/hopper_loop.cuh"

namespace trtconv::gemm {

// An argument of a call that is only type-checked.
template <class T>
T& some();

template <class Loader>
struct LoaderContract {
  using Cursor = typename Loader::Cursor;

  static_assert(std::is_base_of_v<LoaderBase<typename Loader::Operand>, Loader>);
  static_assert(std::is_trivially_copyable_v<Loader>, "a loader is a kernel argument");
  static_assert(32 <= Loader::kNarrowestTile && Loader::kNarrowestTile <= Loader::kWidestTile &&
                Loader::kWidestTile <= 256);
  static_assert(Loader::kPortableLoop || Loader::kHopperLoop);
  static_assert(Loader::kSharedBytes == 0 || !Loader::kPortableLoop, "only the Hopper loop lends shared memory");
  static_assert(Loader::kPrologueBytes == 0 || !Loader::kPortableLoop, "only the Hopper loop runs a prologue");

  // The number of the GEMM's rows, and the pixel that a row's result goes to.
  static_assert(std::is_same_v<decltype(some<const Loader>().rows()), int>);
  static_assert(std::is_same_v<decltype(some<const Loader>().output_pixel(some<const int>())), int>);

  // A thread makes a cursor for each tile, at its first slice of K.
  static_assert(std::is_constructible_v<Cursor, const Loader&, const WorkTile&, const KSlice&>);

  // fetch<kLoads>(slice, next slice, writer) writes the thread's vector of each of its rows for one step, with at most
  // kLoads vectors in registers at once. Rows past the end may hold anything, but must read nothing out of bounds.
  static_assert(std::is_void_v<decltype(some<Cursor>().template fetch<8>(some<const KSlice>(), some<const KSlice>(),
                                                                         some<const StageWriter<>>()))>);

  // With shared memory, every producer calls enter(slice, address, producers) before each step, whoever fetches it.
  template <class C, class = void>
  struct Enters : std::false_type {};
  template <class C>
  struct Enters<C, decltype(some<C>().enter(some<const KSlice>(), uint32_t{}, Producers<kThreads>()))>
      : std::true_type {};
  static_assert(Enters<Cursor>::value == (Loader::kSharedBytes > 0));
};

// FusedEpilogue says what each of these does.
template <class Epilogue>
struct EpilogueContract {
  using Output = typename Epilogue::Output;
  using Place = typename Epilogue::Place;

  static_assert(std::is_trivially_copyable_v<Epilogue>, "an epilogue is a kernel argument");
  static_assert(std::is_same_v<decltype(some<const Epilogue>().channels_last()), bool>);
  static_assert(std::is_same_v<decltype(some<const Epilogue>().has_whole_runs()), bool>);
  static_assert(std::is_same_v<decltype(some<const Epilogue>().has_cheap_activation()), bool>);
  static_assert(std::is_same_v<decltype(some<const Epilogue>().place(0)), Place>);
  static_assert(std::is_same_v<decltype(some<const Epilogue>().target(0, some<const Place[2]>())), Target>);
  static_assert(
      std::is_void_v<decltype(some<const Epilogue>().store(0, 0, some<const Place[2]>(), some<AccumulatorRun[2]>()))>);
  static_assert(std::is_void_v<decltype(some<const Epilogue>().store_whole(0, some<const Place[2]>(),
                                                                           some<AccumulatorRun[2]>()))>);
  static_assert(std::is_void_v<decltype(some<const Epilogue>().store_all(some<const Target[1]>(),
                                                                         some<AccumulatorRun[1][2]>()))>);
};

}  // namespace trtconv::gemm
