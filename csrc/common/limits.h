// The largest sizes that the kernels take. The binding refuses anything larger.
#pragma once

namespace moe {

constexpr int kMaxExperts = 1024;  // routed ones
constexpr int kMaxSharedExperts = 32;
constexpr int kMaxTopK = 32;
constexpr int kMaxExpertGroups = 32;
constexpr int kMaxWidth = 1 << 20;  // H, I, N and K
constexpr int kMaxRows = 1 << 30;   // in a buffer of groups, of which there are kMaxExperts at most

}  // namespace moe
