/* What a trial on several GPUs found out about the paths between them. */
#pragma once

#include "base/reduce_plan.h"
#include "cli/doctor/findings.h"

/* Says whether peer memory works, and prints the time of each path at each size. */
void lks_report_paths(const lks_reduce_plan *plan, lks_findings *f);
