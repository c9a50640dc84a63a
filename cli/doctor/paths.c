#include "cli/doctor/paths.h"

#include "cli/doctor/trial.h"

static void print_size(const lks_reduce_plan *plan, const lks_reduce_size *size, FILE *out)
{
    fprintf(out, "%16d", size->rows);
    for (lks_reduce_path path = 0; path < LKS_REDUCE_PATHS; path++) {
        if (size->seconds[path] > 0)
            fprintf(out, " %11.1f%c", 1e6 * size->seconds[path], path == size->path ? '*' : ' ');
        else if (plan->paths >> path & 1)
            fprintf(out, " %11s ", "-");
    }
    fputc('\n', out);
}

static void print_table(const lks_reduce_plan *plan, FILE *out)
{
    fprintf(out, "\nMicroseconds to reduce and norm rows of %d; * is the fastest:\n%16s",
            LKS_TIMED_WIDTH, "rows");
    for (lks_reduce_path path = 0; path < LKS_REDUCE_PATHS; path++) {
        if (plan->paths >> path & 1)
            fprintf(out, " %11s ", lks_reduce_path_name(path));
    }
    fputc('\n', out);
    for (int i = 0; i < plan->n_sizes; i++)
        print_size(plan, &plan->sizes[i], out);
}

void lks_report_paths(const lks_reduce_plan *plan, lks_findings *f)
{
    const char *check = "peer memory";
    lks_buf choice = {0};

    if (plan->peer_fault[0])
        lks_found_warning(
            f, check,
            "NCCL will serve, more slowly. Look at `nvidia-smi topo -p2p w`, and turn "
            "off PCIe ACS or the IOMMU; --disable-custom-all-reduce skips this test",
            "%s", plan->peer_fault);
    else if (plan->paths >> LKS_REDUCE_ONE_SHOT & 1)
        lks_found_ok(f, check, "the ranks write to each other's memory, and get the tree's bits");
    else
        lks_found_skipped(f, check, "--disable-custom-all-reduce turns it off");
    lks_reduce_plan_describe(plan, &choice);
    lks_found_ok(f, "paths", "%s", choice.data);
    lks_buf_free(&choice);
    print_table(plan, f->out);
}
