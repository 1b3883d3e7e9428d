// Flash attention of a small batch over an F16 cache.
//
// The cells that a token may see are listed in order and taken a tile at a time, so its sums depend on
// neither the padding nor the other tokens. Heads that share keys and values share their conversion.

#include "invariant.h"
#include "simd.h"

#include "ggml-cpu-impl.h"
#include "ggml-invariant.h"
#include "vec.h"

#ifdef GGML_INVARIANT_SIMD

#include <algorithm>
#include <cmath>

namespace ggml::cpu::invariant {
namespace {

constexpr int TILE      = 64;
constexpr int MAX_HEADS = LANES == 4 ? 4 : 3; // at once; each needs four registers

constexpr ggml_fp16_t MASKED = 0xFC00; // -inf

struct tile {
    int     size;
    int32_t cells[TILE]; // padded to whole vectors with a cell that weighs nothing
    float   bias[TILE];

    // takes the next cells that the mask allows, from `cell` on
    void fill(const ggml_fp16_t * mask, int32_t & cell, int32_t n_cells) {
        int n = 0;
        while (n < TILE && cell < n_cells) {
            if (mask && cell + 8 <= n_cells) { // most of a mask is long runs
                const int masked = _mm_movemask_epi8(_mm_cmpeq_epi16(load16(mask + cell), _mm_set1_epi16((short) MASKED)));
                if (masked == 0xFFFF) {
                    cell += 8;
                    continue;
                }
                if (masked == 0 && n + 8 <= TILE) {
                    _mm256_storeu_si256((__m256i *) (cells + n), _mm256_add_epi32(_mm256_set1_epi32(cell), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)));
                    _mm256_storeu_ps(bias + n, _mm256_cvtph_ps(load16(mask + cell)));
                    cell += 8;
                    n    += 8;
                    continue;
                }
            }
            if (!mask || mask[cell] != MASKED) {
                cells[n]  = cell;
                bias[n++] = mask ? GGML_CPU_FP16_TO_FP32(mask[cell]) : 0.0f;
            }
            ++cell;
        }
        for (size = n; n % FLOATS; ++n) {
            cells[n] = cells[0];
            bias[n]  = -INFINITY;
        }
    }
};

// one head of the keys or the values
struct cache {
    const char * data;
    size_t       stride;
    int64_t      width;

    const ggml_fp16_t * row(int32_t cell) const { return (const ggml_fp16_t *) (data + cell*stride); }
};

// one token's attention, for some heads that share their keys and values
struct task {
    const char *        q;
    size_t              q_stride; // between heads
    cache               k;
    cache               v;
    const ggml_fp16_t * mask;
    int32_t             n_cells;
    float               scale;
    float *             out; // heads follow each other
};

// the running softmax of one head
struct softmax {
    float max = -INFINITY;
    vf    sum = V(setzero_ps)();

    // turns a tile's scores into weights, and returns the factor for what was summed before
    float advance(float * scores, int size) {
        vf top = V(set1_ps)(max);
        for (int i = 0; i < size; i += FLOATS) {
            top = V(max_ps)(top, V(loadu_ps)(scores + i));
        }
        const float new_max = largest(fold_max(top));
        const float factor  = new_max == max ? 1.0f : expf(max - new_max);

        vf added = V(setzero_ps)();
        for (int i = 0; i < size; i += FLOATS) {
            const vf weights = ggml_v_expf(V(sub_ps)(V(loadu_ps)(scores + i), V(set1_ps)(new_max)));
            V(storeu_ps)(scores + i, weights);
            added = V(add_ps)(added, weights);
        }
        max = new_max;
        sum = V(fmadd_ps)(sum, V(set1_ps)(factor), added);
        return factor;
    }

    float total() const {
        float parts[FLOATS];
        V(storeu_ps)(parts, sum);
        float result = 0.0f;
        for (float part : parts) {
            result += part;
        }
        return result;
    }
};

static V_INLINE void prefetch_row(const cache & c, int32_t cell) {
    for (size_t at = 0; at < c.width*sizeof(ggml_fp16_t); at += 64) {
        prefetch(c.row(cell), at);
    }
}

template <int H> static V_INLINE void score(const task & t, const tile & now, const tile & next, float (*scores)[TILE]) {
    for (int first = 0; first < now.size; first += FLOATS) {
        vf fours[H][LANES];
        for (int lane = 0; lane < LANES; ++lane) {
            const ggml_fp16_t * keys[4];
            V_UNROLL
            for (int i = 0; i < 4; ++i) {
                const int at = first + 4*lane + i;
                keys[i] = t.k.row(now.cells[at]);
                prefetch_row(t.v, now.cells[at]);
                if (at < next.size) {
                    prefetch_row(t.k, next.cells[at]);
                }
            }
            vf acc[H][4] = {};
            for (int64_t d = 0; d < t.k.width; d += FLOATS) {
                V_UNROLL
                for (int i = 0; i < 4; ++i) {
                    const vf key = load_halves(keys[i] + d);
                    V_UNROLL
                    for (int h = 0; h < H; ++h) {
                        acc[h][i] = V(fmadd_ps)(key, V(loadu_ps)((const float *) (t.q + h*t.q_stride) + d), acc[h][i]);
                    }
                }
            }
            V_UNROLL
            for (int h = 0; h < H; ++h) {
                fours[h][lane] = sum_within_lanes(acc[h]);
            }
        }
        for (int h = 0; h < H; ++h) {
            V(storeu_ps)(scores[h] + first, V(fmadd_ps)(sum_lanes(fours[h]), V(set1_ps)(t.scale), V(loadu_ps)(now.bias + first)));
        }
    }
}

// adds the weighted values to W vectors of the output, from dimension d on
template <int H, int W> static V_INLINE void mix(const task & t, const tile & now, const float (*weights)[TILE], const float * factors, int64_t d) {
    vf acc[H][W] = {};
    for (int at = 0; at < now.size; ++at) {
        const ggml_fp16_t * values = t.v.row(now.cells[at]) + d;
        V_UNROLL
        for (int i = 0; i < W; ++i) {
            const vf value = load_halves(values + i*FLOATS);
            V_UNROLL
            for (int h = 0; h < H; ++h) {
                acc[h][i] = V(fmadd_ps)(value, V(set1_ps)(weights[h][at]), acc[h][i]);
            }
        }
    }
    V_UNROLL
    for (int h = 0; h < H; ++h) {
        V_UNROLL
        for (int i = 0; i < W; ++i) {
            float * out = t.out + h*t.v.width + d + i*FLOATS;
            V(storeu_ps)(out, V(fmadd_ps)(V(loadu_ps)(out), V(set1_ps)(factors[h]), acc[h][i]));
        }
    }
}

template <int H> void attend(const task & t) {
    softmax heads[H];
    tile    tiles[2];
    int32_t cell = 0;

    std::fill_n(t.out, H*t.v.width, 0.0f);

    tiles[0].fill(t.mask, cell, t.n_cells);
    for (int turn = 0; tiles[turn].size > 0; turn ^= 1) {
        const tile & now = tiles[turn];
        tiles[turn ^ 1].fill(t.mask, cell, t.n_cells);

        alignas(64) float scores[H][TILE];
        float factors[H];
        score<H>(t, now, tiles[turn ^ 1], scores);
        for (int h = 0; h < H; ++h) {
            factors[h] = heads[h].advance(scores[h], now.size);
        }

        int64_t d = 0;
        for (; d + 4*FLOATS <= t.v.width; d += 4*FLOATS) {
            mix<H, 4>(t, now, scores, factors, d);
        }
        for (; d < t.v.width; d += FLOATS) {
            mix<H, 1>(t, now, scores, factors, d);
        }
    }

    for (int h = 0; h < H; ++h) {
        const float total = heads[h].total();
        ggml_vec_scale_f32(t.v.width, t.out + h*t.v.width, total == 0.0f ? 0.0f : 1.0f/total);
    }
}

bool covers(const ggml_tensor * dst) {
    const ggml_tensor * q    = dst->src[0];
    const ggml_tensor * k    = dst->src[1];
    const ggml_tensor * v    = dst->src[2];
    const ggml_tensor * mask = dst->src[3];

    const bool plain = !dst->src[4] && !dst->src[5] &&              // no sinks, no list of rows
                       ggml_get_op_params_f32(dst, 1) == 0.0f &&    // no ALiBi
                       ggml_get_op_params_f32(dst, 2) == 0.0f &&    // no soft cap
                       (!mask || (mask->type == GGML_TYPE_F16 && mask->ne[2] == 1));

    return plain && ggml_invariant_width(q->ne[1]) && ggml_is_contiguous(dst) && k->ne[2] == v->ne[2] &&
           q->type == GGML_TYPE_F32 && q->nb[0] == sizeof(float) &&
           k->type == GGML_TYPE_F16 && k->nb[0] == sizeof(ggml_fp16_t) && k->ne[0] % FLOATS == 0 &&
           v->type == GGML_TYPE_F16 && v->nb[0] == sizeof(ggml_fp16_t) && v->ne[0] % FLOATS == 0;
}

void flash_attn(const ggml_compute_params * params, ggml_tensor * dst) {
    const ggml_tensor * q    = dst->src[0];
    const ggml_tensor * k    = dst->src[1];
    const ggml_tensor * v    = dst->src[2];
    const ggml_tensor * mask = dst->src[3];

    const int64_t n_tokens = q->ne[1];
    const int64_t sharing  = q->ne[2]/k->ne[2];

    // queries are counted by sequence, head of the cache, token, and head among those that share it
    const int64_t n_queries = ggml_nrows(q);
    const int64_t end       = n_queries*(params->ith + 1)/params->nth;

    for (int64_t at = n_queries*params->ith/params->nth; at < end;) {
        const int64_t token    = at/sharing % n_tokens;
        const int64_t kv_head  = at/(sharing*n_tokens) % k->ne[2];
        const int64_t sequence = at/(q->ne[2]*n_tokens);
        const int64_t head     = kv_head*sharing + at % sharing;

        const auto cache_of = [&](const ggml_tensor * c) {
            return cache{ (const char *) c->data + kv_head*c->nb[2] + sequence/(q->ne[3]/c->ne[3])*c->nb[3], c->nb[1], c->ne[0] };
        };
        const task t = {
            /*.q        =*/ (const char *) q->data + token*q->nb[1] + head*q->nb[2] + sequence*q->nb[3],
            /*.q_stride =*/ q->nb[2],
            /*.k        =*/ cache_of(k),
            /*.v        =*/ cache_of(v),
            /*.mask     =*/ mask ? (const ggml_fp16_t *) ((const char *) mask->data + token*mask->nb[1] + sequence % mask->ne[3]*mask->nb[3]) : nullptr,
            /*.n_cells  =*/ (int32_t) k->ne[1],
            /*.scale    =*/ ggml_get_op_params_f32(dst, 0),
            /*.out      =*/ (float *) ((char *) dst->data + head*dst->nb[1] + token*dst->nb[2] + sequence*dst->nb[3]),
        };

        const int64_t n_heads = std::min<int64_t>({ MAX_HEADS, sharing - at % sharing, end - at });
        switch (n_heads) {
            case 1:  attend<1>(t);         break;
            case 2:  attend<2>(t);         break;
            case 3:  attend<3>(t);         break;
            default: attend<MAX_HEADS>(t); break;
        }
        at += n_heads;
    }
}

}  // namespace
}  // namespace ggml::cpu::invariant

bool ggml_invariant_flash_attn(const ggml_compute_params * params, ggml_tensor * dst) {
    if (params->use_ref || !ggml::cpu::invariant::covers(dst)) {
        return false;
    }
    ggml::cpu::invariant::flash_attn(params, dst);
    return true;
}

#else

bool ggml_invariant_flash_attn(const ggml_compute_params *, ggml_tensor *) { return false; }

#endif
