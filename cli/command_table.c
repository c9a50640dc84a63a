/* The part of arguments.h that names the commands, and writes their help. */
#include <string.h>

#include "cli/arguments.h"
#include "cli/flags/suggest.h"

#define MODEL_IS "MODEL is a folder, or a name on the Hugging Face hub, which is downloaded.\n"

static const lks_command_info commands[] = {
    [LKS_NO_COMMAND] = {.name = ""},
    [LKS_GENERATE] =
        {"generate", "MODEL [PROMPT] ", "Continue a prompt, or run a batch file of requests",
         MODEL_IS "Give either a PROMPT, whose text is streamed, or --input.\n\n"
                  "Examples:\n"
                  "  lockstep generate openai-community/gpt2 \"The capital of France is\" --tp 2\n"
                  "  lockstep generate ./model --input requests.jsonl --output results.jsonl\n"
                  "  mpirun -np 4 lockstep generate ./model \"Hello\" --temperature 0\n",
         2},
    [LKS_CHAT] = {"chat", "MODEL ", "Talk to a model in the terminal",
                  MODEL_IS
                  "Ctrl-C stops an answer, /clear starts over, and Ctrl-D ends the chat.\n\n"
                  "Example:\n"
                  "  lockstep chat HuggingFaceTB/SmolLM2-135M-Instruct\n",
                  1},
    [LKS_SERVE] = {"serve", "MODEL ", "Serve the OpenAI API over HTTP, and the step API over gRPC",
                   MODEL_IS
                   "Each option also has a variable: --api-key is LOCKSTEP_API_KEY.\n"
                   "A command line of 'vllm serve' runs as it is, or is told what to change.\n\n"
                   "Example:\n"
                   "  lockstep serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8000\n",
                   1},
    [LKS_VERIFY] = {"verify", "MODEL ",
                    "Check that the same request gives the same bits, however it is run",
                    MODEL_IS "Exits with 1, naming the first token that differs, if any does.\n\n"
                             "Example:\n"
                             "  lockstep verify openai-community/gpt2 --tp 1,2,4\n",
                    1},
    [LKS_BENCH] = {"bench", "MODEL ", "Time steps through the whole engine, or a running server",
                   MODEL_IS
                   "With --url, only its tokenizer and config are read.\n\nExamples:\n"
                   "  lockstep bench ./model --load-format dummy --rows decode:8x1024\n"
                   "  lockstep bench ./model --url http://127.0.0.1:8000 --workload chat.tsv\n",
                   1},
    [LKS_DOCTOR] = {"doctor", "", "Check the driver, the GPUs, memory, MPI and NCCL on this host",
                    "Says what to do about each failure, and exits with 1 if there is any.\n\n"
                    "Example:\n"
                    "  lockstep doctor --tp 4 --device cuda\n",
                    0},
    [LKS_KEYGEN] =
        {"keygen", "FILE ", "Make the key that workers on other hosts need",
         "Only you can read FILE. Copy it to every host, and give it to the coordinator\n"
         "and the workers as --worker-key-file.\n",
         1},
    [LKS_WORKER] =
        {"worker", "", "Be one rank, under mpirun",
         "The other commands start their own, unless they have --workers external.\n\n"
         "Example:\n"
         "  mpirun -np 4 lockstep worker --coordinator node1:29500 --worker-key-file key\n",
         0},
};

lks_status lks_command_find(const char *name, lks_command *out, lks_error *err)
{
    lks_suggestion best = {0};

    for (size_t i = LKS_NO_COMMAND + 1; i < LKS_COUNT(commands); i++) {
        if (strcmp(name, commands[i].name) == 0) {
            *out = (lks_command)i;
            return LKS_OK;
        }
        lks_suggest(&best, name, commands[i].name, false);
    }
    if (best.name)
        return lks_fail(err, LKS_EINVAL, "unknown command '%.100s'; did you mean %s?", name,
                        best.name);
    return lks_fail(err, LKS_EINVAL, "unknown command '%.100s'", name);
}

const lks_command_info *lks_command_describe(lks_command command)
{
    return command < LKS_COUNT(commands) ? &commands[command] : NULL;
}

const char *lks_command_name(lks_command command)
{
    return commands[command].name;
}

static void print_commands(FILE *out)
{
    fputs("Usage: lockstep COMMAND [ARGUMENTS]\n\n"
          "Tensor-parallel LLM inference that gives the same bits for the same request,\n"
          "on any number of GPUs and in any batch.\n\nCommands:\n",
          out);
    for (size_t i = LKS_NO_COMMAND + 1; i < LKS_COUNT(commands); i++)
        fprintf(out, "  %-10s%s\n", commands[i].name, commands[i].summary);
    fputs("\n'lockstep COMMAND --help' shows a command's options.\n", out);
}

void lks_command_help(lks_command command, FILE *out)
{
    const lks_command_info *info = &commands[command];
    const lks_flag_list flags = lks_command_flags(command);

    if (command == LKS_NO_COMMAND)
        print_commands(out);
    else
        fprintf(out, "Usage: lockstep %s %s[OPTIONS]\n\n%s.\n%s", info->name, info->operands,
                info->summary, info->details);
    lks_flags_print(&flags, out);
    if (1U << command & LKS_MODEL_COMMANDS)
        fputs("\n--no-NAME turns a switch off. Arguments after -- are not options.\n", out);
    free(flags.items);
}
