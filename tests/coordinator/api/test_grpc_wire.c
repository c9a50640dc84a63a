#include <math.h>

#include "coordinator/api/grpc/rpc/wire.h"
#include "proto/lockstep/v1/lockstep.pb-c.h"
#include "tests/unit.h"

#define BYTES(text) text, sizeof(text) - 1

static void frames_are_found_however_they_are_cut(void **state)
{
    static const struct {
        const char *name, *bytes;
        size_t size, used;
        lks_frame_state state;
        const char *message;
    } cases[] = {
        {"nothing", BYTES(""), 0, LKS_FRAME_PARTIAL, ""},
        {"part of a header", BYTES("\0\0\0\0"), 4, LKS_FRAME_PARTIAL, ""},
        {"empty message", BYTES("\0\0\0\0\0"), 5, LKS_FRAME_WHOLE, ""},
        {"part of a message", BYTES("\0\0\0\0\3ab"), 7, LKS_FRAME_PARTIAL, "ab"},
        {"the next frame is left", BYTES("\0\0\0\0\2ab\0\0"), 7, LKS_FRAME_WHOLE, "ab"},
        {"at the limit", BYTES("\0\0\0\1\0a"), 6, LKS_FRAME_PARTIAL, "a"},
        {"past the limit", BYTES("\0\0\0\1\1a"), 5, LKS_FRAME_TOO_LARGE, ""},
        {"the largest size", BYTES("\0\xff\xff\xff\xffz"), 5, LKS_FRAME_TOO_LARGE, ""},
        {"compressed", BYTES("\1\0\0\0\1a"), 5, LKS_FRAME_COMPRESSED, ""},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        for (size_t piece = 1; piece <= 9; piece++) {
            lks_framer framer = {.limit = 256};
            size_t used = 0, more;

            do {
                more = lks_framer_feed(&framer, (const uint8_t *)cases[i].bytes + used,
                                       LKS_MIN(piece, cases[i].size - used));
                used += more;
            } while (more > 0);
            if (used != cases[i].used || lks_framer_state(&framer) != cases[i].state ||
                strcmp(framer.message.data ? framer.message.data : "", cases[i].message) != 0)
                fail_msg("%s, in pieces of %zu: used %zu", cases[i].name, piece, used);
            lks_framer_next(&framer);
        }
    }
}

static void timeouts_have_digits_and_a_unit(void **state)
{
    static const struct {
        const char *text;
        double seconds; /* negative: not a timeout */
    } cases[] = {
        {"2H", 7200}, {"2M", 120},        {"99999999S", 99999999},
        {"5m", 5e-3}, {"5u", 5e-6},       {"5n", 5e-9},
        {"0S", 0},    {"100000000S", -1}, {"S", -1},
        {"", -1},     {"15", -1},         {"-1S", -1},
        {"1.5S", -1}, {"1s", -1},
    };

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        double seconds = -1;

        lks_rpc_parse_timeout(cases[i].text, strlen(cases[i].text), &seconds);
        if (fabs(seconds - cases[i].seconds) > 1e-12)
            fail_msg("'%s' gave %g", cases[i].text, seconds);
    }
}

static void a_status_message_cannot_break_its_header(void **state)
{
    lks_buf out = {0};

    (void)state;
    lks_rpc_encode_status(&out, " a b~%\r\n\x7f\xc3\xa9 ");
    assert_string_equal(out.data, "%20a b~%25%0D%0A%7F%C3%A9%20");
    lks_buf_free(&out);
}

static void unpacking_is_bounded(void **state)
{
    static const struct {
        const char *name, *bytes;
        size_t size, repeats;
        lks_rpc_code code;
    } cases[] = {
        {"the most runs of a step", BYTES("\x3a\x04\x08\x01\x10\x01"), 1 << 16, LKS_RPC_OK},
        {"cut short", BYTES("\x3a\x04\x08"), 1, LKS_RPC_INTERNAL},
        {"empty admits", BYTES("\x2a\x00"), 1 << 20, LKS_RPC_RESOURCE_EXHAUSTED},
        {"unknown fields", BYTES("\x78\x00"), 1 << 20, LKS_RPC_RESOURCE_EXHAUSTED},
    };
    lks_arena arena = {0};

    (void)state;
    for (size_t i = 0; i < LKS_COUNT(cases); i++) {
        ProtobufCMessage *message;
        lks_buf packed = {0};

        for (size_t j = 0; j < cases[i].repeats; j++)
            lks_buf_add(&packed, cases[i].bytes, cases[i].size);
        if (lks_rpc_unpack(&lockstep__v1__step_request__descriptor, packed.data, packed.size,
                           &arena, &message) != cases[i].code)
            fail_msg("%s: not code %d", cases[i].name, cases[i].code);
        lks_arena_reset(&arena);
        lks_buf_free(&packed);
    }
    lks_arena_free(&arena);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(frames_are_found_however_they_are_cut),
        cmocka_unit_test(timeouts_have_digits_and_a_unit),
        cmocka_unit_test(a_status_message_cannot_break_its_header),
        cmocka_unit_test(unpacking_is_bounded),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
