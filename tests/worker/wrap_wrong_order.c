/* Linked with --wrap, this makes several ranks add the same terms in another order than one does,
 * as most engines' do. `lockstep verify` must notice. */
#include "worker/model/reduce.h"

__typeof__(lks_shard_plan) __real_lks_shard_plan, __wrap_lks_shard_plan;
__typeof__(lks_reduce) __real_lks_reduce, __wrap_lks_reduce;

/* Each rank makes one sum of all its columns. */
lks_shard __wrap_lks_shard_plan(const lks_config *config, int rank, int ranks)
{
    lks_shard shard = __real_lks_shard_plan(config, rank, ranks);

    for (int i = 1; ranks > 1 && i < shard.n_leaves; i++) {
        for (lks_layer_shard *s = shard.types; s < shard.types + config->n_types; s++) {
            s->attention_bounds[i] = s->attention_bounds[shard.n_leaves];
            s->ffn_bounds[i] = s->ffn_bounds[shard.n_leaves];
        }
    }
    return shard;
}

/* Eight ranks have one leaf each, so there two leaves change places. */
lks_partials __wrap_lks_reduce(const lks_reduce_args *args, uint64_t *sent)
{
    const lks_partials right = __real_lks_reduce(args, sent);
    lks_partials wrong = right;

    if (args->setup->shard.ranks == LKS_LEAVES && right.at[7]) {
        wrong.at[0] = right.at[7];
        wrong.at[7] = right.at[0];
    }
    return wrong;
}
