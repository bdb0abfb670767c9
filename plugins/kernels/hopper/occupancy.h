#pragma once

namespace trtconv::hopper {

// How many clusters of 2 to 8 blocks the current GPU runs at once, if each block takes a whole SM. It can
// be less than the SMs suggest, since a cluster must lie in one group of them.
int resident_clusters(int blocks);

}  // namespace trtconv::hopper
