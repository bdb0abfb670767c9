// A hash table that maps each site to the lowest of the numbers that were inserted with it, in whatever order.
//
// What it costs is its waits for L2. So one slot answers for two sites that are neighbours along x, and holds their
// coordinates. Where those are too wide for it, it holds some bits of their hash and a number instead, and
// `site_of(number)` gives the site back. So coordinates have no limits.
#pragma once

#include "kernels/sites.cuh"

namespace trtconv {

// The two sites that share a slot. Narrow ones have an image below 2^14, and coordinates of 16 bits with a sign.
class SitePair {
 public:
  using Key = unsigned long long;
  // A slot ends a search until an insertion passes it, which keeps short the searches that find nothing.
  static constexpr Key kEmpty = ~Key{0}, kEndsSearch = Key{1} << 63;

  __device__ explicit SitePair(const Site& site) : site_(site) {
    const uint32_t image = site.image, z = site.at[0] + 0x8000u, y = site.at[1] + 0x8000u, x = site.at[2] + 0x8000u;
    hash_ = image * 0x9e3779b1u + z * 0x85ebca77u + y * 0xc2b2ae3du + (x >> 2) * 0x27d4eb2fu;
    hash_ = (hash_ ^ hash_ >> 15) * 0x2c1b3c6du;
    const bool wide = image >= 1u << 14 || (z | y | x) >= 1u << 16;
    high_ = wide ? kWide | hash_ % (kWide / 2) : image << 16 | z, low_ = y << 16 | x >> 1;
  }

  __device__ Key key(uint32_t number) const { return kEndsSearch | Key{high_} << 32 | (is_wide() ? number : low_); }

  // Of `size`, which is even. Two pairs along x share a sector of the cache.
  __device__ uint32_t slot(uint32_t size) const { return __umulhi(hash_, size) ^ (site_.at[2] >> 1 & 1); }
  // The next slot is a random one, since neighbours would form long chains. The sequence has every value of 32 bits.
  __device__ void move_on() { hash_ = hash_ * 0x2c9277b5u + 0xac564b05u; }

  template <class SiteOf>
  __device__ bool matches(Key key, const SiteOf& site_of) const {
    const bool same_high = static_cast<uint32_t>((key & ~kEndsSearch) >> 32) == high_;
    if (__builtin_expect(!(same_high & is_wide()), true)) return same_high & (static_cast<uint32_t>(key) == low_);
    const Site other = site_of(static_cast<int>(key));
    return other.image == site_.image && other.at[0] == site_.at[0] && other.at[1] == site_.at[1] &&
           other.at[2] >> 1 == site_.at[2] >> 1;
  }

 private:
  static constexpr uint32_t kWide = 1u << 30;

  __device__ bool is_wide() const { return high_ & kWide; }

  Site site_;
  uint32_t hash_, high_, low_;
};

class SiteTable {
 public:
  static constexpr uint32_t kNone = ~0u;

  // For `per_row` numbers for each of the rows. Only as many slots are used as the count needs, and at least a
  // ninth of those stay empty.
  SiteTable(Scratch& scratch, const RowCount& rows, int64_t per_row)
      : rows_(rows), slots_per_row_(std::max<int64_t>(4, per_row + ceil_div<int64_t>(per_row, 8))) {
    require(rows.capacity * per_row <= (1 << 28), "there are too many sites");
    slots_ = scratch.take<Slot>(capacity());
  }

  __host__ __device__ uint32_t capacity() const { return slots_for(rows_.capacity); }
  __device__ uint32_t size() const { return slots_for(rows_()); }
  // Each slot below `size()` needs this first.
  __device__ void clear(uint32_t slot) const { slots_[slot] = {SitePair::kEmpty, {kNone, kNone}}; }

  // Gives the number that this one displaces, or kNone if there was none, or else a lower one. Atomics are slow, so
  // where sites come many times it pays to read first.
  template <bool kReadsFirst = false, class SiteOf>
  __device__ uint32_t insert(const Site& site, uint32_t number, const SiteOf& site_of) const {
    const uint32_t end = size();
    SitePair pair(site);
    Slot* slot;
    uint32_t leader = kNone;
    for (;; pair.move_on()) {
      slot = slots_ + pair.slot(end);
      SitePair::Key found = SitePair::kEmpty;
      if constexpr (kReadsFirst) {
        const uint4 seen = __ldcg(reinterpret_cast<const uint4*>(slot));
        found = key_of(seen), leader = site.at[2] & 1 ? seen.w : seen.z;
      }
      if (found == SitePair::kEmpty) found = atomicCAS(&slot->key, SitePair::kEmpty, pair.key(number));
      if (found == SitePair::kEmpty || pair.matches(found, site_of)) break;
      if (found & SitePair::kEndsSearch) atomicAnd(&slot->key, ~SitePair::kEndsSearch);
    }
    return leader < number ? leader : atomicMin(&slot->numbers[site.at[2] & 1], number);
  }

  // The numbers of three sites of one line along x, or -1. Where they are neighbours, two searches find all.
  template <class SiteOf>
  __device__ void find_three(const Site (&sites)[3], const bool (&wanted)[3], const SiteOf& site_of,
                             int (&numbers)[3]) const {
    const uint32_t end = size();
    Search left{SitePair(sites[0]), wanted[0]}, right{SitePair(sites[2]), wanted[2]};
    do {
      const uint4 first = read(left, end), second = read(right, end);
      left.take(first, site_of), right.take(second, site_of);
    } while (left.open | right.open);
    const auto holds_middle = [&](int i) { return wanted[i] & (sites[i].at[2] >> 1 == sites[1].at[2] >> 1); };
    Search middle{SitePair(sites[1]), wanted[1] && !holds_middle(0) && !holds_middle(2)};
    while (middle.open) middle.take(read(middle, end), site_of);
    if (wanted[1]) middle.numbers = holds_middle(0) ? left.numbers : holds_middle(2) ? right.numbers : middle.numbers;
    numbers[0] = left.number(sites[0]), numbers[1] = middle.number(sites[1]), numbers[2] = right.number(sites[2]);
  }

 private:
  struct alignas(16) Slot {
    SitePair::Key key;
    uint32_t numbers[2];
  };

  __device__ static SitePair::Key key_of(const uint4& slot) { return SitePair::Key{slot.y} << 32 | slot.x; }

  struct Search {
    template <class SiteOf>
    __device__ void take(const uint4& slot, const SiteOf& site_of) {
      const bool found = pair.matches(key_of(slot), site_of);
      if (found) numbers = {slot.z, slot.w};
      open = !found & !(key_of(slot) & SitePair::kEndsSearch);
      pair.move_on();
    }
    __device__ int number(const Site& site) const { return site.at[2] & 1 ? numbers.y : numbers.x; }

    SitePair pair;
    bool open;
    uint2 numbers = {kNone, kNone};
  };

  // A search that has ended gets an empty slot.
  __device__ uint4 read(const Search& search, uint32_t end) const {
    return search.open ? reinterpret_cast<const uint4*>(slots_)[search.pair.slot(end)] : uint4{kNone, kNone, 0, 0};
  }
  // An even number, and never zero.
  __host__ __device__ uint32_t slots_for(uint32_t rows) const { return (rows * slots_per_row_ + 2) & ~1u; }

  RowCount rows_;
  uint32_t slots_per_row_;
  Slot* slots_;
};

}  // namespace trtconv
