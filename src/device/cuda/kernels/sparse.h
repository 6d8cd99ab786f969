#pragma once

#include "device/cuda/runtime.h"
#include "device/cuda/workspace_sizes.h"
#include "device/sparse_operations.h"

// Sparse attention and its indexer. Head sizes are multiples of 8, and the workspace has
// sparse_workspace_bytes().
namespace stoker::cuda {

void index_tokens(const Queue& queue, const IndexTokensArgs& args);
void select_groups(const Queue& queue, const SelectGroupsArgs& args, const WorkLimits& limits,
                   std::byte* workspace);
void attend_sparse(const Queue& queue, const AttendSparseArgs& args, std::byte* workspace);

}  // namespace stoker::cuda
