#include "llama-grammar-mask.h"

#include "llama-grammar.h"
#include "llama-vocab.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>

namespace {

constexpr size_t MAX_FEW    = 4096;
constexpr size_t MAX_STATES = 4096; // a recursive grammar has no end of them

bool is_ascii(char c) {
    return static_cast<unsigned char>(c) < 128;
}

// the pieces of a vocabulary, close together and in sorted order
struct piece_index {
    struct entry {
        uint32_t start;
        uint32_t size;
        uint32_t first_wide; // its first character beyond ASCII; 0 if it has none, or only a part of one
        bool     eog;
        bool     odd;        // an end of generation, or no well-formed text
        bool     broken;     // odd, and of no use unless a character is under way
    };

    std::string              text;
    std::vector<entry>       entries;
    std::vector<llama_token> sorted; // those that are not odd
    std::vector<llama_token> odd;

    explicit piece_index(const llama_vocab & vocab) {
        for (llama_token id = 0; id < (llama_token) vocab.n_tokens(); ++id) {
            const std::string & piece = vocab.token_to_piece(id);

            entry e = { (uint32_t) text.size(), (uint32_t) piece.size(), 0, vocab.is_eog(id), false, false };
            e.odd = e.eog || piece.empty() || piece.find('\0') != std::string::npos;

            const size_t n_ascii = std::find_if_not(piece.begin(), piece.end(), is_ascii) - piece.begin();
            if (!e.odd && n_ascii < piece.size()) {
                const auto [points, rest] = llama_grammar_decode_utf8(piece, {});
                if (rest.n_remain < 0) {
                    e.odd = e.broken = true;
                } else if (n_ascii + 1 < points.size()) {
                    e.first_wide = points[n_ascii];
                    e.odd        = e.first_wide < 128; // an overlong form
                }
            }

            text += piece;
            entries.push_back(e);
            (e.odd ? odd : sorted).push_back(id);
        }
        std::sort(sorted.begin(), sorted.end(), [&](llama_token a, llama_token b) { return piece(a) < piece(b); });
    }

    std::string_view piece(llama_token id) const {
        return { text.data() + entries[id].start, entries[id].size };
    }

    bool describes(const llama_vocab & vocab) const {
        bool same = entries.size() == vocab.n_tokens();
        for (llama_token id = 0; same && id < (llama_token) entries.size(); ++id) {
            same = piece(id) == vocab.token_to_piece(id) && entries[id].eog == vocab.is_eog(id);
        }
        return same;
    }

    // The last one is kept for the next request. It is known by its contents, since an address can be used again.
    static std::shared_ptr<const piece_index> of(const llama_vocab & vocab) {
        static std::mutex                         mutex;
        static std::shared_ptr<const piece_index> last;

        const std::lock_guard<std::mutex> lock(mutex);
        if (!last || !last->describes(vocab)) {
            last = std::make_shared<const piece_index>(vocab);
        }
        return last;
    }
};

struct mask_state {
    std::vector<const llama_grammar_stack *> reading; // the stacks that wait for a character

    bool takes_wide = false; // some character beyond ASCII
    bool takes_any  = false; // every token that no rule names

    std::array<mask_state *, 128>             next = {}; // null until it is needed
    std::map<std::vector<bool>, mask_state *> next_by_match;

    bool                                    is_listed = false;
    std::optional<std::vector<llama_token>> few;

    // false only if no stack takes the first character beyond ASCII of a piece
    bool may_take(uint32_t first_wide) const {
        return takes_wide && (first_wide == 0 || std::any_of(reading.begin(), reading.end(), [&](const auto * stack) {
            return llama_grammar_match_char(stack->back(), first_wide).first;
        }));
    }
};

}

struct llama_grammar_mask {
    enum verdict { NO, YES, ASK }; // ASK: the automaton leaves it to the grammar itself

    std::shared_ptr<const llama_grammar_rules> rules; // the stacks point into them
    std::shared_ptr<const piece_index>         index;

    std::map<llama_grammar_stacks, mask_state> states;
    mask_state                                 dead;

    mask_state * state_of(llama_grammar_stacks stacks) {
        if (stacks.empty()) {
            return &dead;
        }
        std::sort(stacks.begin(), stacks.end());

        const auto [found, is_new] = states.try_emplace(std::move(stacks));
        mask_state & state = found->second;
        if (!is_new) {
            return &state;
        }
        for (const llama_grammar_stack & stack : found->first) {
            if (stack.empty() || stack.back()->type == LLAMA_GRETYPE_TOKEN) {
                continue;
            }
            if (stack.back()->type == LLAMA_GRETYPE_TOKEN_NOT) {
                state.takes_any = true;
                continue;
            }
            state.reading.push_back(&stack);
            state.takes_wide |= std::any_of(stack.back(), llama_grammar_match_char(stack.back(), 0).second, [](const auto & e) {
                return e.type == LLAMA_GRETYPE_CHAR_NOT || e.type == LLAMA_GRETYPE_CHAR_ANY || e.value >= 128;
            });
        }
        return &state;
    }

    mask_state * start(const llama_grammar & grammar) {
        if (rules != grammar.rules) {
            states.clear();
            rules = grammar.rules;
            index = piece_index::of(*grammar.vocab);
        } else if (states.size() > MAX_STATES) {
            states.clear();
        }
        return state_of(grammar.stacks);
    }

    // characters that the same stacks match lead to the same state
    mask_state * find_next(mask_state & from, uint32_t chr) {
        std::vector<bool> matches;
        for (const auto * stack : from.reading) {
            matches.push_back(llama_grammar_match_char(stack->back(), chr).first);
        }

        mask_state *& to = from.next_by_match[matches];
        if (!to) {
            llama_grammar_stacks stacks;
            for (const auto * stack : from.reading) {
                llama_grammar_accept_chr(*rules, *stack, chr, stacks);
            }
            to = state_of(std::move(stacks));
        }
        return to;
    }

    mask_state * step(mask_state * from, char ascii) {
        mask_state *& to = from->next[ascii];
        if (!to) {
            to = find_next(*from, ascii);
        }
        return to;
    }

    verdict judge(const llama_grammar & grammar, mask_state * state, llama_token id) {
        const piece_index::entry & entry = index->entries.at(id);
        const bool mid_character = grammar.partial_utf8.n_remain > 0;
        if (entry.broken && !mid_character) {
            return NO;
        }
        if (entry.odd || (!grammar.opaque_tokens.empty() && llama_grammar_is_opaque(grammar, id))) {
            return ASK;
        }
        if (mid_character) {
            return NO; // only an odd piece begins in the middle of a character
        }
        if (state->takes_any) {
            return YES;
        }
        for (const char c : index->piece(id)) {
            if (!is_ascii(c)) {
                return state->may_take(entry.first_wide) ? ASK : NO;
            }
            state = step(state, c);
            if (state == &dead) {
                return NO;
            }
        }
        return YES;
    }

    // a guess from a sample, on which only speed depends
    bool allows_many(const llama_grammar & grammar, mask_state * state) {
        const size_t stride = index->entries.size() / 128 + 1;

        int allowed = 0;
        for (size_t id = stride; id < index->entries.size() && allowed < 8; id += stride) {
            allowed += judge(grammar, state, id) != NO;
        }
        return allowed == 8;
    }

    // walks the sorted pieces as a tree, leaving each branch where the grammar does
    std::optional<std::vector<llama_token>> list(const llama_grammar & grammar, mask_state * root) {
        if (root->takes_any || allows_many(grammar, root)) {
            return std::nullopt;
        }

        std::vector<llama_token> found = index->odd;
        for (const auto & [first, last] : grammar.opaque_tokens) {
            for (size_t id = first; id <= last && id < index->entries.size(); ++id) {
                found.push_back(id);
            }
        }

        struct branch {
            mask_state *        state;
            size_t              depth;
            const llama_token * begin;
            const llama_token * end;
        };

        std::vector<branch> todo = { { root, 0, index->sorted.data(), index->sorted.data() + index->sorted.size() } };
        while (!todo.empty() && found.size() <= MAX_FEW) {
            branch b = todo.back();
            todo.pop_back();

            // the pieces that end here come first, and those that leave ASCII here come last
            for (; b.begin < b.end && index->piece(*b.begin).size() == b.depth; ++b.begin) {
                found.push_back(*b.begin);
            }
            while (b.begin < b.end && is_ascii(index->piece(*b.begin)[b.depth])) {
                const char   c   = index->piece(*b.begin)[b.depth];
                const auto * end = std::partition_point(b.begin, b.end, [&](llama_token id) { return index->piece(id)[b.depth] == c; });
                if (mask_state * next = step(b.state, c); next != &dead) {
                    todo.push_back({ next, b.depth + 1, b.begin, end });
                }
                b.begin = end;
            }
            for (; b.state->takes_wide && b.begin < b.end && found.size() <= MAX_FEW; ++b.begin) {
                if (b.state->may_take(index->entries[*b.begin].first_wide)) {
                    found.push_back(*b.begin);
                }
            }
        }
        if (found.size() > MAX_FEW) {
            return std::nullopt;
        }

        std::sort(found.begin(), found.end());
        found.erase(std::unique(found.begin(), found.end()), found.end());

        // asking now spares asking at every visit
        std::vector<llama_token_data> candidates;
        for (const llama_token id : found) {
            candidates.push_back({ id, 0.0f, 0.0f });
        }
        apply(grammar, root, candidates.data(), candidates.size());

        found.clear();
        for (const llama_token_data & candidate : candidates) {
            if (candidate.logit != -INFINITY) {
                found.push_back(candidate.id);
            }
        }
        return found;
    }

    void apply(const llama_grammar & grammar, mask_state * state, llama_token_data * candidates, size_t count) {
        std::vector<llama_token_data>   asked;
        std::vector<llama_token_data *> places;
        for (llama_token_data * candidate = candidates; candidate < candidates + count; ++candidate) {
            const verdict v = judge(grammar, state, candidate->id);
            if (v == NO) {
                candidate->logit = -INFINITY;
            } else if (v == ASK) {
                asked.push_back(*candidate);
                places.push_back(candidate);
            }
        }
        if (!asked.empty()) {
            llama_token_data_array array = { asked.data(), asked.size(), -1, false };
            llama_grammar_apply_impl(grammar, &array);
            for (size_t i = 0; i < asked.size(); ++i) {
                *places[i] = asked[i];
            }
        }
    }
};

llama_grammar_mask * llama_grammar_mask_init() {
    return new llama_grammar_mask;
}

void llama_grammar_mask_free(llama_grammar_mask * mask) {
    delete mask;
}

void llama_grammar_mask_apply(llama_grammar_mask * mask, llama_sampler * sampler, llama_token_data_array * cur_p) {
    const llama_grammar * grammar = llama_sampler_get_grammar(sampler);
    if (!grammar || grammar->awaiting_trigger) {
        llama_sampler_apply(sampler, cur_p);
        return;
    }
    mask->apply(*grammar, mask->start(*grammar), cur_p->data, cur_p->size);
}

const std::vector<llama_token> * llama_grammar_mask_few(llama_grammar_mask * mask, llama_sampler * sampler) {
    const llama_grammar * grammar = llama_sampler_get_grammar(sampler);
    if (!grammar || grammar->awaiting_trigger) {
        return nullptr;
    }

    mask_state * state = mask->start(*grammar);
    if (grammar->partial_utf8.n_remain > 0) {
        return &mask->index->odd;
    }
    if (!state->is_listed) {
        state->few       = mask->list(*grammar, state);
        state->is_listed = true;
    }
    return state->few ? &*state->few : nullptr;
}
