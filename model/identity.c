/* The identity is the sum of the hashes of all cells (model/stored.h), so threads may take them in
 * any order. The sums over each band of rows are kept, to add up any shard's digest from. */
#include "model/identity.h"

#include <assert.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#include <xxhash.h>

#include "base/thread.h"
#include "model/arch.h"
#include "model/quant/kv_cache.h"
#include "model/stored.h"

enum {
    BAND_ROWS = 16, /* Heads, FFN tiles and blocks of the vocabulary are all whole bands. */
    BLOCK_BYTES = 8 << 20,
    MAX_THREADS = 8,
};

typedef struct {
    lks_stored stored; /* Its tensors are gone once the checkpoint is closed. */
    uint64_t *sums;    /* [band][cell] */
} hashed_tensor;

/* One thread's work at a time: whole bands. */
typedef struct {
    const hashed_tensor *tensor;
    int first_row, end_row;
} block;

struct lks_identity {
    lks_config config;
    lks_checkpoint *checkpoint;
    lks_file_names files;
    LKS_VEC(hashed_tensor) tensors; /* none for dummy weights */
    size_t *firsts;                 /* by tensor number: where it is, or its first expert */
    LKS_VEC(block) blocks;
    atomic_size_t next;
    _Atomic uint64_t sum;
    uint64_t kv_scales; /* their hash, which every rank's digest has */
    pthread_t threads[MAX_THREADS];
    int n_threads;
};

static uint64_t hash_rope(const lks_rope *rope, uint64_t hash)
{
    const double others[] = {rope->amplitudes[rope->is_long], rope->type == LKS_ROPE_PROPORTIONAL,
                             rope->query_beta, rope->query_beta > 0 ? rope->original_positions : 0};
    float frequencies[LKS_MAX_ROPE_PAIRS] = {0};

    for (int pair = 0; pair < rope->dim / 2; pair++)
        frequencies[pair] = lks_rope_frequency(rope, pair);
    hash = XXH3_64bits_withSeed(frequencies, sizeof frequencies, hash);
    return XXH3_64bits_withSeed(others, sizeof others, hash);
}

static uint64_t hash_maths(const lks_config *c, lks_dtype dtype)
{
    const double numbers[] = {
        c->features, c->hidden, c->vocab, c->embedding_scale, c->logit_scale, c->logit_cap, dtype,
    };
    uint64_t hash = XXH3_64bits(numbers, sizeof numbers);

    for (int layer = 0; layer < c->layers; layer++)
        hash = XXH3_64bits_withSeed(lks_type_of(c, layer), sizeof(lks_layer_type), hash);
    for (int i = 0; i < c->n_ropes; i++)
        hash = hash_rope(&c->ropes[i], hash);
    return XXH3_64bits_withSeed(c->unused_ids, c->n_unused * sizeof *c->unused_ids, hash);
}

static uint64_t hash_schemes(const lks_config *c, const lks_checkpoint *checkpoint, uint64_t hash)
{
    for (int layer = 0; layer < c->layers; layer++) {
        for (lks_role role = layer ? LKS_FIRST_LAYER_ROLE : 0; role < LKS_ROLES; role++) {
            const lks_scheme scheme = lks_scheme_of(c, checkpoint, role, layer);

            if (scheme.code)
                hash = XXH3_64bits_withSeed(&scheme, sizeof scheme,
                                            hash + lks_tensor_number(role, layer));
        }
    }
    return hash;
}

static void list_tensors(lks_identity *identity)
{
    const lks_config *c = &identity->config;

    identity->firsts = lks_alloc(lks_tensor_number(0, c->layers), sizeof *identity->firsts);
    for (int layer = 0; layer < c->layers; layer++) {
        for (lks_role role = 0; role < LKS_ROLES; role++) {
            const uint32_t number = lks_tensor_number(role, layer);
            const int count = lks_count_tensors(c, role, layer);

            identity->firsts[number] = identity->tensors.count;
            for (int expert = 0; expert < count; expert++)
                LKS_PUSH(
                    &identity->tensors,
                    (hashed_tensor){.stored = *lks_checkpoint_stored(
                                        identity->checkpoint, lks_expert_tensor(number, expert))});
        }
    }
}

static void cut_into_blocks(lks_identity *identity, hashed_tensor *tensor)
{
    const lks_stored *m = &tensor->stored;
    const size_t band_bytes =
        (m->packed.codes ? 1 : lks_dtype_size(m->dtype)) * BAND_ROWS * m->columns;
    /* The rows of a transposed tensor share their pages. */
    const int rows = lks_stored_is_transposed(m)
                         ? m->rows
                         : BAND_ROWS * (int)LKS_CEIL_DIV(BLOCK_BYTES, band_bytes);

    tensor->sums = lks_alloc(LKS_CEIL_DIV(m->rows, BAND_ROWS), m->n_cells * sizeof *tensor->sums);
    for (int row = 0; row < m->rows; row += rows)
        LKS_PUSH(&identity->blocks, (block){tensor, row, LKS_MIN(row + rows, m->rows)});
}

/* `spare` holds a band, and is NULL if the rows can be hashed where they lie. */
static uint64_t hash_band(const hashed_tensor *tensor, int first_row, char *spare)
{
    const lks_stored *m = &tensor->stored;
    const int rows = LKS_MIN(BAND_ROWS, m->rows - first_row);
    const size_t size = lks_dtype_size(m->dtype), row_bytes = m->columns * size;
    uint64_t *sums = tensor->sums + (size_t)(first_row / BAND_ROWS) * m->n_cells, total = 0;

    if (spare)
        lks_stored_copy(m, first_row, rows, 0, m->columns, spare, row_bytes);
    for (int r = 0; r < rows; r++) {
        const char *row = spare ? spare + r * row_bytes : lks_stored_at(m, first_row + r, 0);

        for (int cell = 0; cell < m->n_cells; cell++)
            sums[cell] +=
                lks_stored_hash(m, first_row + r, cell, row + m->cell_bounds[cell] * size);
    }
    for (int cell = 0; cell < m->n_cells; cell++)
        total += sums[cell];
    return total;
}

/* Or the whole model would count as this process's memory. */
static void drop_pages(const char *start, const char *end)
{
    start -= (uintptr_t)start % (size_t)sysconf(_SC_PAGESIZE);
    madvise((void *)start, end - start, MADV_DONTNEED);
}

static void drop_packed_pages(const block *b)
{
    const lks_stored *m = &b->tensor->stored;
    const lks_packed *p = &m->packed;
    const lks_tensor *const all[] = {p->codes, p->scales.tensor, p->zeros.tensor};

    if (!lks_packed_is_transposed(p))
        drop_pages(p->codes->data + lks_stored_row(m, b->first_row) * p->step,
                   p->codes->data + (lks_stored_row(m, b->end_row - 1) + 1) * p->step);
    for (size_t i = 0; b->end_row == m->rows && i < LKS_COUNT(all) && all[i]; i++)
        drop_pages(all[i]->data, all[i]->data + all[i]->bytes);
}

static uint64_t hash_packed_block(const block *b)
{
    const lks_stored *m = &b->tensor->stored;
    lks_band band = lks_band_alloc(m, 0, m->columns);
    uint64_t total = 0;

    for (int first = b->first_row; first < b->end_row; first += band.rows) {
        lks_band_read(&band, first, b->end_row - first);
        for (int r = 0; r < band.rows; r++) {
            uint64_t *sums = b->tensor->sums + (size_t)((first + r) / BAND_ROWS) * m->n_cells;

            for (int cell = 0; cell < m->n_cells; cell++) {
                const uint64_t hash = lks_band_hash(&band, r, cell);

                sums[cell] += hash;
                total += hash;
            }
        }
    }
    lks_band_free(&band);
    drop_packed_pages(b);
    return total;
}

static uint64_t hash_dense_block(const block *b)
{
    const lks_stored *m = &b->tensor->stored;
    char *spare = lks_stored_is_transposed(m)
                      ? lks_alloc((size_t)BAND_ROWS * m->columns, lks_dtype_size(m->dtype))
                      : NULL;
    uint64_t sum = 0;

    for (int row = b->first_row; row < b->end_row; row += BAND_ROWS)
        sum += hash_band(b->tensor, row, spare);
    free(spare);
    drop_pages(lks_stored_at(m, b->first_row, 0), lks_stored_at(m, b->end_row - 1, m->columns - 1));
    return sum;
}

static void *hash_blocks(void *argument)
{
    lks_identity *identity = argument;
    sigset_t bus;

    sigemptyset(&bus); /* for lks_checkpoint_open's handler */
    sigaddset(&bus, SIGBUS);
    pthread_sigmask(SIG_UNBLOCK, &bus, NULL);
    for (size_t i; (i = identity->next++) < identity->blocks.count;) {
        const block *b = &identity->blocks.items[i];

        identity->sum +=
            b->tensor->stored.packed.codes ? hash_packed_block(b) : hash_dense_block(b);
    }
    return NULL;
}

lks_identity *lks_identity_start(const lks_config *config, lks_checkpoint *checkpoint)
{
    lks_identity *identity = lks_alloc(1, sizeof *identity);
    lks_error ignored; /* lks_identity_get does what no thread has. */

    identity->config = *config;
    identity->checkpoint = checkpoint;
    identity->sum = hash_schemes(config, checkpoint,
                                 hash_maths(config, lks_checkpoint_dtype(config, checkpoint)));
    identity->kv_scales = lks_kv_scales_hash(config, checkpoint);
    identity->sum += identity->kv_scales + (config->quantization.kv_type != LKS_KV_PLAIN);
    if (!checkpoint)
        return identity;

    identity->files = lks_checkpoint_files(checkpoint);
    list_tensors(identity);
    for (size_t i = 0; i < identity->tensors.count; i++)
        cut_into_blocks(identity, &identity->tensors.items[i]);
    while (identity->n_threads < MAX_THREADS &&
           lks_start_thread(&identity->threads[identity->n_threads], hash_blocks, identity,
                            &ignored) == LKS_OK)
        identity->n_threads++;
    return identity;
}

uint64_t lks_identity_get(lks_identity *identity)
{
    if (!identity->checkpoint)
        return identity->sum;
    hash_blocks(identity);
    while (identity->n_threads > 0)
        pthread_join(identity->threads[--identity->n_threads], NULL);
    lks_checkpoint_close(identity->checkpoint);
    identity->checkpoint = NULL;
    return identity->sum;
}

static uint64_t piece_digest(const lks_identity *identity, const lks_piece *piece)
{
    const size_t first = identity->firsts[lks_first_expert_tensor(piece->tensor)];
    const hashed_tensor *tensor =
        &identity->tensors.items[first + (piece->tensor >> LKS_EXPERT_SHIFT)];
    const lks_stored *m = &tensor->stored;
    const int end = piece->first_row + piece->rows;
    uint64_t sum = 0;

    assert(piece->first_row % BAND_ROWS == 0 && (end % BAND_ROWS == 0 || end == m->rows));
    for (int band = piece->first_row / BAND_ROWS; band * BAND_ROWS < end; band++) {
        for (int cell = 0; cell < m->n_cells; cell++) {
            if (lks_stored_has_cell(m, cell, piece->first_column, piece->columns))
                sum += tensor->sums[band * m->n_cells + cell];
        }
    }
    return sum;
}

static uint64_t weight_digest(const lks_identity *identity, const lks_weight *weight)
{
    uint64_t sum = 0;

    for (int index = 0; index < weight->stack; index++) {
        const lks_weight w = lks_weight_in_stack(weight, index);

        for (int i = 0; i < w.n_pieces; i++)
            sum += piece_digest(identity, &w.pieces[i]);
    }
    return sum;
}

uint64_t lks_identity_digest(lks_identity *identity, const lks_shard *shard)
{
    const lks_config *config = &identity->config;
    uint64_t sum = identity->kv_scales;

    lks_identity_get(identity);
    for (int layer = 0; identity->firsts && layer < config->layers; layer++) {
        for (int kind = layer ? LKS_FIRST_LAYER_WEIGHT : 0; kind < LKS_WEIGHT_KINDS; kind++) {
            const lks_weight w = lks_shard_weight(config, NULL, shard, kind, layer);

            sum += weight_digest(identity, &w);
        }
    }
    return sum;
}

lks_file_names lks_identity_files(const lks_identity *identity)
{
    return identity->files;
}

void lks_identity_destroy(lks_identity *identity)
{
    if (!identity)
        return;
    identity->next = identity->blocks.count;
    lks_identity_get(identity);
    for (size_t i = 0; i < identity->tensors.count; i++)
        free(identity->tensors.items[i].sums);
    for (size_t i = 0; i < identity->files.count; i++)
        free(identity->files.items[i]);
    free(identity->files.items);
    free(identity->tensors.items);
    free(identity->firsts);
    free(identity->blocks.items);
    free(identity);
}
