// Attention, the softmax's gradient and grouped matmuls in bf16, for CPUs with AVX512-BF16. avx512.py calls them.
//
// All sums are in fp32. Each output is computed by one thread in a fixed order, so no bit depends on the threads.

#include <immintrin.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <vector>

namespace {

using Half = uint16_t;                                // a bf16
typedef uint32_t __attribute__((may_alias)) Pair;     // two that are neighbours along the summed dimension
constexpr long LANES = 16, TILE = 64;
constexpr float LOG2E = 1.44269504089f;
constexpr Half HOPELESS = 0xf000;  // -1.6e29, which leaves room for arithmetic

__m512 load(const Half* from) {
    return (__m512)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)from)), 16);
}
void store(Half* to, __m512 x) { _mm256_storeu_si256((__m256i*)to, (__m256i)_mm512_cvtneps_pbh(x)); }
__m512 load(const float* from) { return _mm512_loadu_ps(from); }
void store(float* to, __m512 x) { _mm512_storeu_ps(to, x); }

// 2^x to 3e-6: Taylor's series for the fraction, and the integer part as an exponent.
__m512 exp2(__m512 x) {
    __m512 whole = _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT), f = x - whole;
    __m512 series = _mm512_set1_ps(1.3333558e-3f);
    for (float term : {9.6181291e-3f, 5.5504109e-2f, 0.24022651f, 0.69314718f, 1.f})
        series = _mm512_fmadd_ps(series, f, _mm512_set1_ps(term));
    return _mm512_scalef_ps(series, whole);
}

// Memory that a thread keeps between calls. `slot` tells apart those that are in use together.
template <class T>
T* scratch(int slot, long count) {
    struct alignas(64) Line { char bytes[64]; };
    thread_local std::vector<Line> slots[8];
    slots[slot].resize(std::max(slots[slot].size(), count * sizeof(T) / 64 + 1));
    return (T*)slots[slot].data();
}

struct Operand {
    const Pair* pairs;
    long step;        // from one pair to the next that is summed
    long stride = 1;  // from one row of the left operand to the next; the right one's columns are always neighbours
};

// A left operand that is summed along its rows, as it lies in memory.
Operand in_place(const Half* x, long stride) { return {(const Pair*)x, 1, stride / 2}; }

// An operand that is summed down its columns: rows 2i and 2i + 1 are interleaved.
Operand pack_columns(const Half* x, long stride, long rows, long columns, Pair* to) {
    for (long row = 0; row < rows; row += 2)
        for (long c = 0; c < columns; c += LANES) {
            __m512i even = _mm512_srli_epi32((__m512i)load(x + row * stride + c), 16);
            __m512i odd = row + 1 < rows ? (__m512i)load(x + (row + 1) * stride + c) : _mm512_setzero_si512();
            _mm512_storeu_si512(to + row / 2 * columns + c, even | odd);
        }
    return {to, columns};
}

// A right operand that is summed along its rows: they become columns.
Operand pack_rows(const Half* x, long stride, long rows, long columns, Pair* to) {
    for (long row = 0; row < rows; row++)
        for (long pair = 0; pair < columns / 2; pair++) to[pair * rows + row] = ((const Pair*)(x + row * stride))[pair];
    return {to, rows};
}

template <int ROWS, int VECTORS, class Finish>
inline void block(Operand a, Operand b, long pairs, long row, long column, Finish& finish) {
    __m512 sums[ROWS][VECTORS] = {};
    const Pair *left = a.pairs + row * a.stride, *right = b.pairs + column;
    for (long pair = 0; pair < pairs; pair++, left += a.step, right += b.step)
        for (int r = 0; r < ROWS; r++)
            for (int v = 0; v < VECTORS; v++)
                sums[r][v] = _mm512_dpbf16_ps(sums[r][v], (__m512bh)_mm512_set1_epi32(left[r * a.stride]),
                                              (__m512bh)_mm512_loadu_si512(right + v * LANES));
#pragma GCC unroll 16
    for (int i = 0; i < ROWS * VECTORS; i++)
        finish(row + i / VECTORS, column + i % VECTORS * LANES, sums[i / VECTORS][i % VECTORS]);
}

// Give each 16 sums of a [rows, columns] product to `finish(row, column, sums)`, while they are in registers.
template <int VECTORS = 4, class Finish>
void matmul(Operand a, Operand b, long rows, long columns, long depth, Finish finish, long column = 0) {
    constexpr int ROWS = VECTORS == 4 ? 4 : 8;
    for (; column + VECTORS * LANES <= columns; column += VECTORS * LANES) {
        long row = 0;
        for (; row + ROWS <= rows; row += ROWS) block<ROWS, VECTORS>(a, b, (depth + 1) / 2, row, column, finish);
        for (; row < rows; row++) block<1, VECTORS>(a, b, (depth + 1) / 2, row, column, finish);
    }
    if constexpr (VECTORS > 1) matmul<1>(a, b, rows, columns, depth, finish, column);
}

auto added_to(float* total, long stride) {
    return [=](long row, long c, __m512 x) { store(total + row * stride + c, load(total + row * stride + c) + x); };
}
auto stored_in(Half* out, long stride) {
    return [=](long row, long c, __m512 x) { store(out + row * stride + c, x); };
}

// Which of 16 queries from `query` on see a key. `first` is the first key that each query of the row sees.
__mmask16 sees(const int* first, long query, long key) {
    __mmask16 not_before = key <= query ? 0xffff : key - query < LANES ? 0xffff << (key - query) : 0;
    return _mm512_mask_cmple_epi32_mask(not_before, _mm512_loadu_si512(first + query), _mm512_set1_epi32(key));
}

// q, k and v are [B, T, heads, size], each with its own distance between tokens. T is a multiple of TILE.
struct Sizes {
    long q_stride, k_stride, v_stride, rows, length, heads, kv_heads, size;
};

struct Heads : Sizes {
    const Half *q, *k, *v;
    const int* first;
    float scale;

    Heads only(long task) const {
        long row = task / heads, head = task % heads;
        Heads own = *this;
        own.q += row * length * q_stride + head * size;
        own.k += row * length * k_stride + head / (heads / kv_heads) * size;
        own.v += row * length * v_stride + head / (heads / kv_heads) * size;
        own.first += row * length;
        return own;
    }
};

}  // namespace

extern "C" {

// Scores lie as [keys, queries], so that a softmax runs down the lanes. `normalisers` [B, heads, T] are in base 2.
void attention_forward(const Half* q, const Half* k, const Half* v, const int* firsts, const Sizes* sizes, float scale,
                       Half* outputs, float* normalisers, long threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long task = 0; task < sizes->rows * sizes->heads; task++) {
        Heads h = Heads{*sizes, q, k, v, firsts, scale}.only(task);
        long stride = h.heads * h.size;
        Half* out = outputs + task / h.heads * h.length * stride + task % h.heads * h.size;
        Operand values = pack_columns(h.v, h.v_stride, h.length, h.size, scratch<Pair>(0, h.length * h.size / 2));
        float* scores = scratch<float>(1, h.length * TILE);
        for (long start = 0; start < h.length; start += TILE) {
            long first = h.first[start] / 2 * 2, keys = start + TILE - first;
            Operand queries = pack_rows(h.q + start * h.q_stride, h.q_stride, TILE, h.size, scratch<Pair>(2, TILE * h.size));
            float peaks[TILE], totals[TILE] = {};
            std::fill_n(peaks, TILE, -INFINITY);
            matmul(in_place(h.k + first * h.k_stride, h.k_stride), queries, keys, TILE, h.size, [&](long key, long c, __m512 x) {
                x *= h.scale * LOG2E;
                store(scores + key * TILE + c, x);
                store(peaks + c, _mm512_mask_max_ps(load(peaks + c), sees(h.first, start + c, first + key), load(peaks + c), x));
            });
            Half* weights = scratch<Half>(3, h.length * TILE);
            for (long key = 0; key < keys; key++)
                for (long c = 0; c < TILE; c += LANES) {
                    __m512 x = exp2(load(scores + key * TILE + c) - load(peaks + c));
                    x = _mm512_maskz_mov_ps(sees(h.first, start + c, first + key), x);
                    store(totals + c, load(totals + c) + x);
                    store(weights + key * TILE + c, x);
                }
            for (long query = 0; query < TILE; query++) {
                normalisers[task * h.length + start + query] = peaks[query] + std::log2(totals[query]);
                totals[query] = 1 / totals[query];
            }
            Operand seen = {values.pairs + first / 2 * h.size, h.size};
            matmul(pack_columns(weights, TILE, keys, TILE, (Pair*)scores), seen, TILE, h.size, keys, [&](long query, long c, __m512 x) {
                store(out + (start + query) * stride + c, x * totals[query]);
            });
        }
    }
}

// d_k and d_v are [B, heads, T, size], apart for each query head.
void attention_backward(const Half* q, const Half* k, const Half* v, const int* firsts, const Sizes* sizes, float scale,
                       const Half* outputs, const Half* d_outputs, const float* normalisers,
                        Half* d_q, float* d_k, float* d_v, long threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long task = 0; task < sizes->rows * sizes->heads; task++) {
        Heads h = Heads{*sizes, q, k, v, firsts, scale}.only(task);
        long size = h.size, stride = h.heads * size, place = task / h.heads * h.length * stride + task % h.heads * size;
        float *d_keys = d_k + task * h.length * size, *d_values = d_v + task * h.length * size;
        std::fill_n(d_keys, h.length * size, 0.f);
        std::fill_n(d_values, h.length * size, 0.f);
        Operand keys = pack_columns(h.k, h.k_stride, h.length, size, scratch<Pair>(0, h.length * size / 2));
        for (long start = 0; start < h.length; start += TILE) {
            const Half *queries = h.q + start * h.q_stride, *d_out = d_outputs + place + start * stride;
            Operand q_across = pack_rows(queries, h.q_stride, TILE, size, scratch<Pair>(1, TILE * size));
            Operand d_out_across = pack_rows(d_out, stride, TILE, size, scratch<Pair>(2, TILE * size));
            Operand q_down = pack_columns(queries, h.q_stride, TILE, size, scratch<Pair>(3, TILE * size));
            Operand d_out_down = pack_columns(d_out, stride, TILE, size, scratch<Pair>(4, TILE * size));
            float* d_queries = scratch<float>(5, TILE * size);
            std::fill_n(d_queries, TILE * size, 0.f);
            const float* normaliser = normalisers + task * h.length + start;
            alignas(64) float expected[TILE], wide[TILE * TILE];  // each query's mean gradient of a weight; the weights
            alignas(64) Half weights[TILE * TILE], d_scores[TILE * TILE];
            for (long query = 0; query < TILE; query++) {
                __m512 sum = {};
                for (long c = query * stride; c < query * stride + size; c += LANES)
                    sum += load(d_out + c) * load(outputs + place + start * stride + c);
                expected[query] = _mm512_reduce_add_ps(sum);
            }
            for (long first = h.first[start] / TILE * TILE; first <= start; first += TILE) {
                matmul(in_place(h.k + first * h.k_stride, h.k_stride), q_across, TILE, TILE, size, [&](long key, long c, __m512 x) {
                    x = exp2(x * (h.scale * LOG2E) - load(normaliser + c));
                    store(wide + key * TILE + c, _mm512_maskz_mov_ps(sees(h.first, start + c, first + key), x));
                });
                matmul(in_place(h.v + first * h.v_stride, h.v_stride), d_out_across, TILE, TILE, size, [&](long key, long c, __m512 x) {
                    __m512 weight = load(wide + key * TILE + c);
                    store(weights + key * TILE + c, weight);
                    store(d_scores + key * TILE + c, (x - load(expected + c)) * weight * h.scale);
                });
                matmul(in_place(weights, TILE), d_out_down, TILE, size, TILE, added_to(d_values + first * size, size));
                matmul(in_place(d_scores, TILE), q_down, TILE, size, TILE, added_to(d_keys + first * size, size));
                Operand seen = {keys.pairs + first / 2 * size, size};
                matmul(pack_columns(d_scores, TILE, TILE, TILE, (Pair*)wide), seen, TILE, size, TILE, added_to(d_queries, size));
            }
            for (long query = 0; query < TILE; query++)
                for (long c = 0; c < size; c += LANES)
                    store(d_q + place + (start + query) * stride + c, load(d_queries + query * size + c));
        }
    }
}

// Overwrite logits with the gradient of scale x (cross-entropy + z_loss x normaliser^2). They lie in tiles
// [tokens, tile], of which the last ends at the `padded` vocabulary.
void softmax_gradient(Half* logits, long tokens, long tile, long vocabulary, long padded, const int64_t* targets,
                      const float* scales, float z_loss, float* normalisers, float* chosen, long threads) {
#pragma omp parallel for num_threads(threads)
    for (long token = 0; token < tokens; token++) {
        auto over_row = [&](auto visit) {
            for (long first = 0; first < padded; first += tile) {
                long width = std::min(tile, padded - first);
                Half* part = logits + first * tokens + token * width;
                for (long c = 0; c < width; c += LANES) visit(part + c, first + c);
            }
        };
        // The padding gets a logit whose exponential is zero. The next token's logits are fetched meanwhile.
        long last = (padded - 1) / tile * tile;
        Half* tail = logits + last * tokens + token * (padded - last);
        std::fill(tail + vocabulary - last, tail + padded - last, HOPELESS);
        __m512 peaks = _mm512_set1_ps(-INFINITY), totals = {};
        over_row([&](Half* part, long) { peaks = _mm512_max_ps(peaks, load(part)); });
        float peak = _mm512_reduce_max_ps(peaks), *row = scratch<float>(0, padded);
        long target = std::max<long>(targets[token], 0), first = target / tile * tile;
        Half* wanted = logits + first * tokens + token * std::min(tile, padded - first) + target - first;
        chosen[token] = load(std::array<Half, LANES>{*wanted}.data())[0];
        over_row([&](Half* part, long c) {
            __builtin_prefetch(part + tile);
            __m512 x = exp2((load(part) - peak) * LOG2E);
            store(row + c, x);
            totals += x;
        });
        float total = _mm512_reduce_add_ps(totals), normaliser = normalisers[token] = peak + std::log(total);
        float factor = scales[token] * (1 + 2 * z_loss * normaliser) / total;
        over_row([&](Half* part, long c) { store(part, load(row + c) * factor); });
        Half gradient[LANES];
        store(gradient, _mm512_set1_ps(row[target] * factor - scales[token]));
        *wanted = gradient[0];
    }
}

// Multiply each group's rows of x [rows, depth] by its matrix: [depth, columns], or if `transposed` [columns, depth].
void grouped_matmul(const Half* x, const Half* matrices, const int* ends, long groups, long depth, long columns,
                    long transposed, Half* out, long threads) {
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (long group = 0; group < groups; group++)
        for (long column = 0; column < columns; column += 4 * TILE) {
            long start = group ? ends[group - 1] : 0, rows = ends[group] - start;
            const Half* matrix = matrices + group * depth * columns;
            Pair* packed = scratch<Pair>(0, depth * TILE / 2);
            for (long c = column; rows && c < std::min(columns, column + 4 * TILE); c += TILE) {
                long width = std::min(TILE, columns - c);
                Operand panel = transposed ? pack_rows(matrix + c * depth, depth, width, depth, packed)
                                           : pack_columns(matrix + c, columns, depth, width, packed);
                matmul(in_place(x + start * depth, depth), panel, rows, width, depth, stored_in(out + start * columns + c, columns));
            }
        }
}

// For each group, the transpose of its rows of a [rows, height] times its rows of b [rows, width].
void grouped_outer(const Half* a, const Half* b, const int* ends, long groups, long height, long width, Half* out, long threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long group = 0; group < groups; group++) {
        long start = group ? ends[group - 1] : 0, rows = ends[group] - start, pairs = (rows + 1) / 2;
        Operand left = pack_columns(a + start * height, height, rows, height, scratch<Pair>(0, pairs * height));
        for (long c = 0; c < width; c += TILE) {
            long columns = std::min(TILE, width - c);
            Operand panel = pack_columns(b + start * width + c, width, rows, columns, scratch<Pair>(1, pairs * TILE));
            matmul(left, panel, height, columns, rows, stored_in(out + group * height * width + c, width));
        }
    }
}

}  // extern "C"
