// Raw scores to predictions of the same type, with a thread for each row. Each
// function is the one of that name in silvic_ray/model/links.py, and LINK names the one to use.

typedef SCORE_TYPE Score;

FUNCTION double exact(Score score) { return sizeof(Score) == 4 ? widen(score) : score; }
FUNCTION Score rounded(double z) { return sizeof(Score) == 4 ? Score(narrow(z)) : Score(z); }

struct Row {
  const Score* raw;
  Score* scores;
  i64 count;
  double scale, divisor;

  // To match NumPy, the intrinsic keeps this product from being fused with a later addition.
  FUNCTION double operator[](i64 k) const { return __dmul_rn(exact(raw[k]) / divisor, scale); }

  template <typename Function>
  FUNCTION void each(Function function) const {
    for (i64 k = 0; k < count; k++) scores[k] = rounded(function((*this)[k]));
  }

  // The first NaN if there is one, and otherwise the first of the largest.
  FUNCTION i64 largest() const {
    i64 best = 0;
    for (i64 k = 1; k < count && !isnan((*this)[best]); k++)
      if (!((*this)[k] <= (*this)[best])) best = k;
    return best;
  }
};

FUNCTION void identity(Row row) { row.each([](double z) { return z; }); }
FUNCTION void signed_square(Row row) { row.each([](double z) { return z * fabs(z); }); }
FUNCTION void sigmoid(Row row) { row.each([](double z) { return 1 / (1 + exp(-z)); }); }
FUNCTION void exp(Row row) { row.each([](double z) { return exp(z); }); }
FUNCTION void step(Row row) { row.each([](double z) { return double(z > 0); }); }
FUNCTION void argmax(Row row) { row.scores[0] = rounded(row.largest()); }

FUNCTION double softplus_of(double z) { return fmax(z, 0.0) + log1p(exp(-fabs(z))); }
FUNCTION void softplus(Row row) { row.each([](double z) { return softplus_of(z); }); }

FUNCTION void expectiles(Row row) {
  double total = row[0];
  row.scores[0] = rounded(total);
  for (i64 k = 1; k < row.count; k++) row.scores[k] = rounded(total += softplus_of(row[k]) + 1e-6);
}

FUNCTION void softmax(Row row) {
  const double top = row[row.largest()];
  double total = 0;
  for (i64 k = 0; k < row.count; k++) total += exp(row[k] - top);
  row.each([=](double z) { return exp(z - top) / total; });
}

// An insertion sort, as quantiles are few and nearly in order. NaN goes last.
FUNCTION void sorted(Row row) {
  for (i64 k = 0; k < row.count; k++) {
    const double z = row[k];
    i64 at = k;
    for (; at && !isnan(z) && !(exact(row.scores[at - 1]) <= z); at--)
      row.scores[at] = row.scores[at - 1];
    row.scores[at] = rounded(z);
  }
}

FUNCTION void mean_variance(Row row) {
  identity(row);
  row.scores[1] = rounded(exp(2 * row[1]));
}

// `raw` has shape (row_count, output_count), and `scores` (row_count, width).
KERNEL(256) link(const Score* raw, Score* scores, i64 row_count, i64 output_count, i64 width,
                 double scale, double divisor) {
  const i64 row = global_thread();
  if (row < row_count)
    LINK(Row{raw + row * output_count, scores + row * width, output_count, scale, divisor});
}
