#include "worker/step/results.h"

#include "base/half.h"
#include "base/mem.h"

void lks_results_create(Lks__Wire__StepDone *done, size_t max_sampled, int max_top)
{
    lks__wire__step_done__init(done);
    done->tokens = lks_alloc(max_sampled, sizeof *done->tokens);
    done->logprobs = lks_alloc(max_sampled, sizeof *done->logprobs);
    done->finishes = lks_alloc(max_sampled, sizeof *done->finishes);
    done->ranks = lks_alloc(max_sampled, sizeof *done->ranks);
    done->top_counts = lks_alloc(max_sampled, sizeof *done->top_counts);
    done->accepted = lks_alloc(max_sampled, sizeof *done->accepted);
    done->top_tokens = lks_alloc(max_sampled * max_top, sizeof *done->top_tokens);
    done->top_logprobs = lks_alloc(max_sampled * max_top, sizeof *done->top_logprobs);
}

void lks_results_set(Lks__Wire__StepDone *done, const lks_sampled_token *sampled,
                     const lks_top_token *tops, int max_top, size_t count)
{
    bool ranked = false;
    size_t n_tops = 0;

    for (size_t i = 0; i < count; i++) {
        const lks_sampled_token *result = &sampled[i];
        const int rank = result->token < 0 ? 0 : result->rank;
        const int n_top = rank > 0 ? LKS_MAX(0, LKS_MIN(result->n_top, max_top)) : 0;

        done->tokens[i] = result->token;
        done->logprobs[i] = result->logprob;
        done->finishes[i] = (uint32_t)result->finish;
        done->ranks[i] = (uint32_t)rank;
        done->top_counts[i] = (uint32_t)n_top;
        ranked |= rank > 0;
        for (int j = 0; j < n_top; j++, n_tops++) {
            done->top_tokens[n_tops] = tops[i * max_top + j].token;
            done->top_logprobs[n_tops] = tops[i * max_top + j].logprob;
        }
    }
    done->n_tokens = done->n_logprobs = done->n_finishes = count;
    done->n_ranks = done->n_top_counts = ranked ? count : 0;
    done->n_top_tokens = done->n_top_logprobs = n_tops;
}

/* FNV-1a by words: a change in any one of them always shows. */
static uint64_t mix(uint64_t sum, uint32_t word)
{
    return (sum ^ word) * 0x100000001b3;
}

uint64_t lks_results_checksum(const int32_t *inputs, size_t n_inputs,
                              const lks_sampled_token *sampled, size_t n_sampled)
{
    uint64_t sum = 0xcbf29ce484222325;

    for (size_t i = 0; i < n_inputs; i++)
        sum = mix(sum, (uint32_t)inputs[i]);
    for (const lks_sampled_token *result = sampled; result < sampled + n_sampled; result++) {
        sum = mix(mix(sum, (uint32_t)result->token), (uint32_t)result->finish);
        sum = mix(sum, result->token < 0 ? 0 : lks_float_bits(result->logprob));
    }
    return sum ? sum : 1;
}

void lks_results_free(Lks__Wire__StepDone *done)
{
    free(done->tokens);
    free(done->logprobs);
    free(done->finishes);
    free(done->ranks);
    free(done->top_counts);
    free(done->accepted);
    free(done->top_tokens);
    free(done->top_logprobs);
}
