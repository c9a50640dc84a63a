/* A script is the steps of a replay, and its writer packs runs into them. */
#pragma once

#include "base/buf.h"
#include "coordinator/engine/state.h"

/* Where the results of a run go, in the report that the engine waits for. */
typedef struct {
    size_t first_row, n_rows;
    bool is_round;
    size_t index; /* among the rounds */
    size_t first_route_byte, route_bytes;
} lks_script_result;

typedef struct {
    lks_buf packed;
    LKS_VEC(lks_script_result) results; /* for each run, if they are the engine's */
    bool completes;                     /* it ends the rerun of one of the engine's steps */
    size_t engine_rows, engine_rounds;  /* in the report of that step */
    size_t engine_route_bytes;          /* likewise */
    size_t n_runs;
    uint64_t last_id; /* the sequence of its last run */
} lks_script_step;

typedef LKS_VEC(lks_script_step) lks_script;

void lks_script_pack(const Lks__Wire__Step *step, lks_buf *out);

/* Takes admissions and runs in order, and ends a step wherever the next one does not fit it. */
typedef struct {
    const lks_engine_config *config;
    lks_script *script;
    bool isolate;
    lks_message message;
    lks_script_step step;   /* the open one */
    int32_t tokens, sent;   /* that it computes, and that it admits */
    size_t *used, *written; /* for each page, the last step that used or wrote it, from 1 */
    int32_t next_slot;
    uint64_t redone; /* the engine's step whose runs come next, which numbers the script's */
} lks_script_writer;

lks_script_writer lks_script_writer_open(const lks_engine_config *config, int32_t device_pages,
                                         bool isolate, lks_script *script);
void lks_script_writer_close(lks_script_writer *writer);

/* Ends the open step, even an empty one. */
void lks_script_writer_end(lks_script_writer *writer);

/* Ends the open step unless it is empty. */
void lks_script_writer_flush(lks_script_writer *writer);

/* Puts the sequence into its slot, with its whole page tables. */
void lks_script_writer_admit(lks_script_writer *writer, const lks_sequence *seq);

/* Computes `seq` from seq->computed up to `end`, with a draft model too, in a slot of the writer's
 * choice, which it sets. Group g's table may repeat a page every periods[g] entries. Slots that
 * were filled earlier are lost. */
void lks_script_writer_compute(lks_script_writer *writer, lks_sequence *seq, int32_t end,
                               const int32_t *periods);

/* Adds one of the engine's runs. Rounds come before the others. */
void lks_script_writer_redo(lks_script_writer *writer, const lks_flight_run *run, int32_t slot);
