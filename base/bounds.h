/* Limits that the coordinator, the workers and the kernels must agree on. */
#pragma once

enum {
    LKS_DEFAULT_TOP_LOGPROBS = 20, /* alternatives that a position may report on any server */
    LKS_MAX_TOP_LOGPROBS = 1024,   /* and under --max-logprobs */
    LKS_MAX_STOP_IDS = 64,         /* a request's stop tokens and the model's EOS tokens together */
    LKS_MAX_LOGIT_BIAS = 1024,     /* entries in one request's logit_bias */
    LKS_MAX_PAGE_SIZE = 256,       /* tokens; a page size is a power of two */
    LKS_MAX_DRAFTS = 8,            /* speculative tokens in one round */
    LKS_MAX_VOCAB = 1 << 20,
    LKS_MAX_HIDDEN = 16384,      /* and a multiple of 16 */
    LKS_MAX_EXPERTS = 512,       /* in one layer */
    LKS_MAX_ACTIVE_EXPERTS = 16, /* that one token takes there */

    LKS_MAX_CONTEXT = 1 << 24,     /* tokens of one sequence */
    LKS_MAX_SEQUENCES = 1 << 16,   /* that have a slot */
    LKS_MAX_STEP_TOKENS = 1 << 20, /* computed in one step */
    LKS_MAX_CACHE_GROUPS = 16,     /* page tables of one sequence */
    LKS_MAX_STATE_SAVES = 3,       /* copies of its recurrent state that one run can leave */
    LKS_MAX_IN_FLIGHT = 2,         /* steps that were sent and are not done */

    /* A gated delta net's keys and values have this size, and its convolution this many taps. */
    LKS_DELTA_DIM = 128,
    LKS_CONV_TAPS = 4,

    /* Log-sum-exp goes by blocks of this many tokens, and a rank's share is whole blocks. */
    LKS_VOCAB_BLOCK = 2048,
    /* The FFN's width is padded with zeros to whole tiles, the units of its leaves. */
    LKS_FFN_TILE = 64,
    /* A gated FFN's weight rows alternate in runs of this many: gate, up, gate, up. */
    LKS_GATE_RUN = 8,
};
