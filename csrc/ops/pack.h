// Between NVFP4 in the checkpoint layout and in the packed one.
#pragma once

#include "formats/repack.h"
#include "ops/groups.h"

namespace moe {

// pack() returns the first invalid scale, or kNoScale; on a GPU it waits for the stream to do so.
// refresh() repacks the n-tiles that have a stale sample, in the matrices whose groups have rows.
// refresh_all() compares every cell of those matrices, not just the samples.

namespace cpu {
MOE_EXPORT ScaleId pack(const RepackParams& p);
MOE_EXPORT void unpack(const RepackParams& p);
MOE_EXPORT void refresh(const RepackParams& p, const Groups& groups);
MOE_EXPORT void refresh_all(const RepackParams& p, const Groups& groups);
}  // namespace cpu

namespace cuda {
MOE_EXPORT ScaleId pack(const RepackParams& p, ScaleId* workspace, Stream stream);
MOE_EXPORT void unpack(const RepackParams& p, Stream stream);
MOE_EXPORT void refresh(const RepackParams& p, const Groups& groups, Stream stream);
MOE_EXPORT void refresh_all(const RepackParams& p, const Groups& groups, Stream stream);
}  // namespace cuda

}  // namespace moe
