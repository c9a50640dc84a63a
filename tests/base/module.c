#include "base/module.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "base/mem.h"
#include "tests/unit.h"

/* As a worker does after an upgrade. Any shared object will do for a module. */
static void a_module_with_no_file_left_loads_from_the_preferred_folder(void **state)
{
    static char folder[] = "/tmp/lockstep-test-XXXXXX";
    const int original = open(SOME_MODULE, O_RDONLY), held = memfd_create("module", 0);
    char *target = lks_format("/proc/%d/fd/%d", getpid(), held);
    char *link = lks_format("%s/" LKS_MODULE_FILE, mkdtemp(folder), "held");
    lks_error err;
    void *symbol;

    (void)state;
    assert_true(sendfile(held, original, NULL, 1 << 30) > 0);
    assert_int_equal(symlink(target, link), 0);
    assert_int_equal(lks_module_symbol("held", "clock_gettime", &symbol, &err), LKS_ENOTFOUND);
    lks_module_prefer(folder);
    assert_int_equal(lks_module_symbol("held", "clock_gettime", &symbol, &err), LKS_OK);
    assert_int_equal(lks_module_symbol("held", "no_such_symbol", &symbol, &err), LKS_EIO);
    unlink(link);
    rmdir(folder);
    free(target);
    free(link);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_module_with_no_file_left_loads_from_the_preferred_folder),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
