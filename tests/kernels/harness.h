/* What the kernel tests share. Each kernel faces three kinds of check:
 *
 *   - on the CPU, a naive float64 reference written from the headers' formulas;
 *   - on any other back end, the CPU's result, within rounding;
 *   - to the bit: the subject against its twin, and against itself in another batch or layout.
 *
 * A test is a series of cases. A failed check prints what it saw and lets the rest run. All host
 * and device memory that a case gets from here is released when the next one begins. */
#pragma once

#include <math.h>
#include <string.h>

#include "kernels/kernels.h"
#include "tests/unit.h"

/* A case runs if its size is at most the run's. */
typedef enum {
    SMALL,  /* --quick */
    MEDIUM, /* the CPU */
    LARGE,  /* a GPU */
} case_size;

typedef struct {
    lks_device *subject;
    lks_device *twin; /* the same back end with other instructions or threads */
    lks_device *cpu;  /* the subject's model, or NULL if the subject is the CPU */
    case_size size;
    const char *filter; /* only cases with this in their name */
    long part, parts;   /* of those, only each `parts`-th, from number `part` on */
    char **argv;
} test_rig;

extern test_rig rig;

/* harness.c */

/* False if the case is to be left out. Seeds the random numbers from the name. */
bool begin_case(case_size size, const char *format, ...) LKS_PRINTF(2, 3);

/* Ends a test, and fails it if any check did. */
void end_cases(void);

int cases_run(void);
void report(const char *format, ...) LKS_PRINTF(1, 2);

/* Whether the subject takes activations of this type. */
bool supported(lks_dtype dtype);

/* Releases early what was allocated after the mark. */
size_t memory_mark(void);
void release_since(size_t mark);

/* Zeroed. */
void *host_alloc(size_t count, size_t size);
const char *label(const char *format, ...) LKS_PRINTF(1, 2);

/* A copy on the device, between guards that are NaNs and that are checked on release.
 * --quick leaves them out, so that a sanitizer sees every stray access. NULL stays NULL. */
void *upload_bytes(lks_device *dev, const void *host, size_t bytes);
void download_bytes(lks_device *dev, void *host, const void *memory, size_t bytes);

/* As `alloc` gives it; NULL if there is not that much. */
void *device_alloc(lks_device *dev, size_t bytes);

#define UPLOAD(dev, host, count) upload_bytes(dev, host, (size_t)(count) * sizeof *(host))

uint32_t random_bits(void);
int random_below(int n);
float random_float(void); /* uniform in (-1, 1) */
int32_t *random_order(int n);

/* arrays.c */

/* A dense matrix on the host. Zero stands for an absent one. */
typedef struct {
    lks_dtype dtype;
    int64_t rows, columns;
    void *data;
} matrix;

/* All NaNs, as outputs are beforehand and as they must stay where nothing is to be written. */
matrix poisoned(lks_dtype dtype, int64_t rows, int64_t columns);
matrix random_matrix(lks_dtype dtype, int64_t rows, int64_t columns, float scale);
matrix slice(matrix m, int64_t row, int64_t rows, int64_t column, int64_t columns);
matrix converted(matrix m, lks_dtype dtype);

size_t bytes_of(matrix m);
void *address(matrix m, int64_t row, int64_t column);
double get(matrix m, int64_t row, int64_t column);
void set(matrix m, int64_t row, int64_t column, double x);
double round_to(lks_dtype dtype, double x);

/* The root of the partials that are present, at one element, as lks_partials defines it. */
double reference_root(const matrix *parts, int64_t row, int64_t column);

void *upload(lks_device *dev, matrix m);
matrix download(lks_device *dev, const void *memory, matrix like);

/* Puts `m` `offset` elements into an allocation and returns the allocation, or NULL if the device
 * is too small. */
void *upload_at(lks_device *dev, matrix m, int64_t offset);

typedef struct {
    double relative, absolute;
} tolerance;

/* The most that one rounding changes a value, relative to it. For float32 it also allows for a
 * sum's order. */
double epsilon(lks_dtype dtype);

void expect_close(const char *what, matrix got, matrix want, tolerance t);
void expect_same(const char *what, matrix got, matrix want);
void expect_ints(const char *what, const int32_t *got, const int32_t *want, size_t count);

/* quantised.c */

/* Puts a random matrix of the shape of `m` on the device, and its weights in `decoded`. */
lks_matrix random_quantised(lks_device *dev, lks_matrix m, matrix decoded);
