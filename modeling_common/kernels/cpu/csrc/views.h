// Finds a row, a head or a slot in a launch's tensors.
#pragma once

template <class T> INLINE T* row(const Rows& x, Index i) { return (T*)x.data + i * x.stride; }

template <class T> INLINE T* head(const Heads& x, Index batch, Index token, Index index) {
    return (T*)x.data + batch * x.batch_stride + token * x.token_stride + index * x.head_stride;
}

template <class Op> INLINE Index slot_of(const Op& op, Index b) { return op.slots ? op.slots[b] : b; }

template <class Op> INLINE bool is_in_cache(const Op& op, Index b) {
    return op.ends[b] >= 0 && op.ends[b] <= op.capacity && slot_of(op, b) >= 0 && slot_of(op, b) < op.slot_count;
}
