// Fused attention: softmax(q @ k.T * scale + mask) @ v, with float32 sums and no matrix of scores in memory.
//
// The operands are q, k, v, the mask or None, the result, whose rows are dense, and in training the logsumexp of each
// row. A kernel that meets NaN, an infinity or a huge number declines, and ATen then overwrites what it had written.
#include "../common/module.h"

#include "attention_decode.h"
#include "attention_prefill.h"

namespace {

// The multiply-adds that repay one more thread. A few rows wait for memory, of which two cores read more than one.
constexpr int64_t PREFILL_SHARE = 150'000, DECODE_SHARE = 100'000;
constexpr int64_t TEAM_SHARE = 15'000;  // for a few rows, if the threads are already waiting

int attend(const Call* call) {
  const Attention attention(*call);
  const Array out(call->operands[4], attention.q.type);
  const Array logsumexp(call->count > 5 ? call->operands[5] : Operand{}, FLOAT32);
  if (!attention.is_regular() || !(out.has_dense_rows || out.width() == 1)) return DECLINED;
  const int64_t work = attention.multiply_adds();
  if (attention.rows <= decoding::FEW_ROWS && !logsumexp.data)
    return decoding::attend(attention, out, threads_for(work, call->team ? TEAM_SHARE : DECODE_SHARE, call->threads));
  return prefill(attention, {out, logsumexp}, threads_for(work, PREFILL_SHARE, call->threads));
}

}  // namespace

MAGI_MODULE({"attend", attend})
