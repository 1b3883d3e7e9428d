"""`--spec-auto`: its policy on simulated machines, and the server that follows it.

No test reads a real clock. The policy is told the time, and the server is given a false one.
"""

import ctypes
import os
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes import c_double
from dataclasses import dataclass
from functools import cache

import pytest

from gguf_graft import assets
from gguf_graft.serving.server import start_server
from gguf_graft.serving.settings import serve_settings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the false clock is preloaded")

BINDINGS = """
#include "speculative-costs.cpp"
#include "speculative-lookup.cpp"
#include "speculative-odds.cpp"
#include "speculative-policy.cpp"

static common_speculative_policy * policy;
static std::vector<common_speculative_policy::sequence> seqs;
static common_speculative_lookup lookup(64);

extern "C" {
void start(int n_seq) {
    delete policy;
    policy = new common_speculative_policy(n_seq, { 7, 31, 32, false });
    seqs.resize(n_seq);
}
void join(int s, int n_match) { seqs[s] = { s, 1000, n_match }; }
int plan() { return policy->plan(seqs); }
void offer(int s, double p) { seqs[s].head_p.push_back(p); }
void drafted(double time) { policy->drafted(time); }
void choose() { policy->choose(seqs); }
int chosen(int s) { return seqs[s].n_draft; }
int from_lookup(int s) { return seqs[s].from_lookup; }
void verified(double time) { policy->verified(time); }
void finished(double time) { policy->finished(time); }
void learn_head(int s, int i, double p, int ok) {
    policy->learn_head(s, i, seqs[s].n_match, p, ok);
}
void learn_token(int s, int n_match, int ok) { policy->learn_token(s, n_match, ok); }

double guess_between(double narrower, double wider) {
    common_speculative_costs costs;
    for (int i = 0; i < costs.N_MEASURED; ++i) {
        costs.record({ costs.VERIFY, 4, 3 }, narrower);
        costs.record({ costs.VERIFY, 4, 5 }, wider);
    }
    return costs.get({ costs.VERIFY, 4, 4 }).likely;
}

void assign(int * text, int n) { lookup.assign({ text, text + n }); }
void push(int token) { lookup.push(token); }
int predict(int * out, int n) {
    std::vector<int> tokens;
    lookup.predict(lookup.n_match() ? n : 0, tokens);
    std::copy(tokens.begin(), tokens.end(), out);
    return lookup.n_match();
}
}
"""

# By this clock a batch of any width takes the model a millisecond, and a drafter DRAFTER
# microseconds. The host then takes HOST to get at the logits, and each reading adds up to JITTER.
CLOCK = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
static _Thread_local uint64_t now, noise, owed;
int64_t ggml_time_us(void) {
    noise = noise * 6364136223846793005u + 1442695040888963407u;
    return now += 1 + (noise >> 33) % JITTER;
}
int llama_process(void * context, int type, void * batch) {
    static void * model;
    model = model ? model : context;
    now += context == model ? 1000 : DRAFTER;
    owed = context == model ? HOST : owed;
    return ((int (*)(void *, int, void *)) dlsym(RTLD_NEXT, "llama_process"))(context, type, batch);
}
float * llama_get_logits_ith(void * context, int i) {
    now += owed;
    owed = 0;
    return ((float * (*)(void *, int)) dlsym(RTLD_NEXT, "llama_get_logits_ith"))(context, i);
}
"""


def compiled(path, source, language, *flags):
    compiler = os.environ.get("CXX", "c++")
    command = [compiler, "-shared", "-fPIC", *flags, "-o", path, "-x", language, "-"]
    subprocess.run(command, input=source, text=True, check=True)
    return path


@pytest.fixture(scope="module")
def library(fork, tmp_path_factory):
    path = tmp_path_factory.mktemp("policy") / "policy.so"
    common = fork.source_dir / "common"
    return ctypes.CDLL(compiled(path, BINDINGS, "c++", "-std=c++17", f"-I{common}"))


@dataclass
class Machine:
    """Costs in plain steps. The first uses of a shape build a graph, and so does a longer cache."""

    draft: float
    token: float
    build: float
    noise: float
    host: float = 0.01

    def cost(self, drafts, width):
        return self.draft * drafts + 1 + self.token * (width - 1) + self.host

    def best_fixed(self, acceptance):
        return max(sum(acceptance**i for i in range(n + 1)) / self.cost(n, n + 1) for n in range(8))


MACHINES = {
    "large card": Machine(draft=0.07, token=0.05, build=1, noise=0.02),
    "small card": Machine(draft=0.05, token=0.03, build=0.3, noise=0.02),
    "small model": Machine(draft=0.3, token=0.02, build=1, noise=0.02, host=1),
    "processor": Machine(draft=0.15, token=0.35, build=0.05, noise=0.15),
}
on_each_machine = pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)


class Simulation:
    def __init__(self, library, machine, slots=1, seed=0):
        library.start(slots)
        self.policy, self.machine, self.random = library, machine, random.Random(seed)
        self.matches, self.built, self.depth, self.widest = [0] * slots, set(), 0, 0
        self.pace = 1

    def clock(self, shape, cost):
        """What the policy is told: the cost with noise, on a context that slows as it grows."""
        shape = (shape, self.depth // 1024)
        cost += self.machine.build * (shape not in self.built)
        self.built.add(shape)
        noise = 1 + self.random.expovariate(1 / self.machine.noise)
        return cost, c_double(5000 * self.pace * cost * noise * (1 + self.depth / 2000))

    def speed(self, tokens, acceptance, copying=0.0, telling=False):
        """Tokens a step. With `telling`, the head is sure of some tokens and knows which."""
        policy, slots, draw = self.policy, range(len(self.matches)), self.random.random
        start, spent = self.depth, 0.0
        while self.depth < start + tokens:
            for slot in slots:
                policy.join(slot, self.matches[slot])
            drafts = policy.plan()
            rights = [[draw() < acceptance for _ in range(drafts)] for _ in slots]
            claims = [[0.05 + 0.9 * (ok if telling else draw()) for ok in row] for row in rights]
            if drafts:
                cost, time = self.clock(-drafts, self.machine.draft * drafts)
                spent += cost
                policy.drafted(time)
            for slot in slots:
                for claim in claims[slot]:
                    policy.offer(slot, c_double(claim))
            policy.choose()
            width = sum(1 + policy.chosen(slot) for slot in slots)
            self.widest = max(self.widest, width)
            cost, time = self.clock(width, self.machine.cost(0, width) - self.machine.host)
            spent += cost + self.machine.host
            policy.verified(time)
            policy.finished(c_double(5000 * self.machine.host))
            for slot in slots:
                self.advance(slot, rights[slot], claims[slot], copying)
        return (self.depth - start) / spent

    def advance(self, slot, rights, claims, copying):
        policy, length = self.policy, self.policy.chosen(slot)
        for i in range(length + 1):
            if i < len(rights) and all(rights[:i]):
                policy.learn_head(slot, i, c_double(claims[i]), rights[i])
            copied = self.random.random() < copying
            policy.learn_token(slot, self.matches[slot], copied)
            self.matches[slot] = self.matches[slot] + 1 if copied else self.random.randrange(1, 4)
            self.depth += 1
            if i == length or not (copied if policy.from_lookup(slot) else rights[i]):
                break


@on_each_machine
@pytest.mark.parametrize("acceptance", [0.1, 0.7])
def test_policy_keeps_up_with_the_best_fixed_length(library, machine, acceptance):
    run = Simulation(library, machine)
    run.speed(250, acceptance)
    assert run.speed(4000, acceptance) > 0.96 * machine.best_fixed(acceptance)


@on_each_machine
def test_policy_follows_a_text_that_changes(library, machine):
    run = Simulation(library, machine)
    for acceptance in (0.9, 0.05, 0.9):
        run.speed(300, acceptance)
        assert run.speed(1000, acceptance) > 0.85 * machine.best_fixed(acceptance)


def test_policy_gets_over_a_slow_start(library):
    run = Simulation(library, Machine(draft=0.2, token=0.08, build=0.05, noise=0.02))
    run.pace = 1.5
    run.speed(8, 0.1)
    run.pace = 1
    assert run.speed(400, 0.1) > 0.95


def test_a_width_that_was_measured_cold_does_not_hide_its_neighbour(library):
    library.guess_between.restype = c_double
    assert 8 < library.guess_between(c_double(8), c_double(13)) < 9


def test_policy_verifies_only_what_the_head_is_sure_of(library):
    machine = Machine(draft=0.02, token=0.35, build=0.05, noise=0.15)
    speed = Simulation(library, machine).speed(2000, 0.7, telling=True)
    assert speed > 1.04 * machine.best_fixed(0.7)


def test_policy_takes_long_lookups_for_a_copy(library):
    machine = MACHINES["small card"]
    speed = Simulation(library, machine).speed(2000, 0.8, copying=0.99)
    assert speed > 2 * machine.best_fixed(0.8)


def test_slots_share_the_widest_batch(library):
    run = Simulation(library, MACHINES["small card"], slots=3)
    run.speed(1000, 0.8, copying=0.99)
    assert 16 < run.widest <= 32


def test_lookup_continues_the_longest_match(library):
    def predicted(text=None, length=4):
        if text is not None:
            library.assign((ctypes.c_int * len(text))(*text), len(text))
        tokens = (ctypes.c_int * length)()
        return library.predict(tokens, length), list(tokens)

    assert predicted([])[0] == predicted([1, 2, 3])[0] == 0
    assert predicted([1, 2, 3, 4, 5, 9, 2, 3, 7, 1, 2, 3]) == (3, [4, 5, 9, 2])
    assert predicted([1, 2, 3, 4, 5, 9, 2, 3, 7, 8, 2, 3]) == (2, [7, 8, 2, 3])
    assert predicted([1, 2, 1]) == (1, [2, 1, 2, 1])
    file = list(range(100, 200))
    assert predicted([*file, 0, *file[:70]]) == (64, file[70:74])
    for token in (5, *file[71:73]):  # an edit
        library.push(token)
    assert predicted() == (2, file[73:77])


LOOP = "def parse("  # Sapling goes on to repeat two lines
GREEDY = {"prompt": LOOP, "n_predict": 96, "temperature": 0, "n_probs": 2, "cache_prompt": False}
SEEDED = GREEDY | {"n_predict": 48, "temperature": 0.5, "seed": 3, "post_sampling_probs": True}
AUTO = "--spec-auto"
ERRATIC = 2000


@pytest.fixture(scope="module")
def serve(fork, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clocks")

    @cache
    def clock(jitter, drafter, host):
        times = f"-DJITTER={jitter}", f"-DDRAFTER={drafter}", f"-DHOST={host}"
        return compiled(folder / f"{jitter}-{drafter}-{host}.so", CLOCK, "c", *times)

    @contextmanager
    def start(*arguments, jitter=1, drafter=50, host=0, ctx=256, **choices):
        settings = serve_settings(assets.SAPLING_DONOR, ctx=ctx, server_args=arguments, **choices)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LD_PRELOAD", str(clock(jitter, drafter, host)))
            with start_server(settings, fork) as server:
                yield server

    return start


def complete(server, request):
    return server.client.post("/completion", request)


def rows(reply):
    return reply["completion_probabilities"]


def two_turns(server, text):
    """What a reply that stops late in `text` leaves in the cache, and the next turn takes."""
    stop = text[-110:-10]
    first = complete(server, GREEDY | {"stop": [stop]})
    assert first["stop_type"] == "word"
    turn = {"prompt": f"{LOOP}{first['content']}{stop}\n# next", "n_predict": 1}
    return first["tokens_cached"], complete(server, turn)["timings"]["cache_n"]


@pytest.fixture(scope="module")
def plain(serve):
    with serve(draft=0) as server:
        greedy, seeded = complete(server, GREEDY), complete(server, SEEDED)
        return {"greedy": greedy, "seeded": seeded, "turns": two_turns(server, greedy["content"])}


@pytest.mark.parametrize(
    "drafter", [{}, {"draft_model": assets.SAPLING_TRUNK}], ids=["head", "draft model"]
)
def test_choices_change_no_token(serve, plain, drafter):
    with serve(AUTO, draft=7, jitter=ERRATIC, **drafter) as server:
        greedy, seeded = complete(server, GREEDY), complete(server, SEEDED)
    assert 0 < greedy["timings"]["draft_n_accepted"] < greedy["timings"]["draft_n"]
    assert rows(greedy) == rows(plain["greedy"])
    assert rows(seeded) == rows(plain["seeded"])


def test_lookup_needs_no_head_and_stops_where_plain_decoding_does(serve, plain):
    with serve(AUTO, draft=0) as server:
        reply = complete(server, GREEDY)
        assert reply["timings"]["draft_n_accepted"] > 48
        assert rows(reply) == rows(plain["greedy"])
        assert two_turns(server, reply["content"]) == plain["turns"]


def test_a_dear_draft_pays_only_where_the_host_is_slow(serve):
    def accepted(host):
        arguments = AUTO, "--spec-lookup-n-max", "0"
        choices = {"draft": 3, "draft_model": assets.SAPLING_TRUNK, "drafter": 4000, "host": host}
        with serve(*arguments, **choices) as server:
            return complete(server, GREEDY)["timings"].get("draft_n_accepted", 0)

    assert accepted(host=0) < 16
    assert accepted(host=100_000) > 48


def first_drafts(server):
    """By position, the head's first draft and its probability, from the log of one reply."""
    prompt = "a = f(1, 2)\nb = f(1, 3)\nc = f(2, 3)\n"
    sampled = {"temperature": 0.5, "seed": 1, "ignore_eos": True}
    complete(server, GREEDY | sampled | {"prompt": prompt, "n_predict": 180})
    complete(server, GREEDY | {"n_predict": 1})  # by now the log has all of the first
    pattern = r"candidate +0, pos +0: +(\d+) \( *([\d.]+)\).*?(?:#tokens=|n_tokens = )(\d+)"
    found = re.findall(pattern, server.log.read_text(errors="replace"), re.DOTALL)
    return {position: (token, float(p)) for token, p, position in found}


def test_head_stays_in_step_through_lookups(serve):
    with serve("-lv", "5", AUTO, draft=3) as server:
        mixed = first_drafts(server)
        assert "from the lookup" in server.log.read_text(errors="replace")
    with serve("-lv", "5", draft=1) as server:
        steady = first_drafts(server)
    shared = mixed.keys() & steady.keys()
    assert len(shared) > 20
    for position in shared:
        token, p = steady[position]
        assert mixed[position] == (token, pytest.approx(p, abs=0.02))


def test_slots_draft_side_by_side(serve, plain):
    with serve(AUTO, "-np", "3", ctx=768, draft=7) as server, ThreadPoolExecutor() as pool:
        replies = list(pool.map(complete, [server] * 3, [GREEDY] * 3))
    for reply in replies:
        assert reply["timings"]["draft_n_accepted"] > 48
        assert reply["content"] == plain["greedy"]["content"]
