# usage: Rscript api_calls.R JOB ROWS IN OUT.  OUT is the seconds for the job, then its answer.
# A job lists the methods that gmm offers to do it, and the fastest is reported.
args <- commandArgs(TRUE)
n <- as.integer(args[2])
input <- matrix(readBin(args[3], "double", file.size(args[3]) / 8), n)
suppressMessages(library(gmm))
now <- function() as.numeric(Sys.time())

el <- function(g) { force(g); function() -n * getLamb(g, type = "EL", method = "Wu")$obj }
statistic <- function(g) 2 * nrow(g) * getLamb(g, type = "EL", method = "Wu")$obj
by_type <- function(type) lapply(c("iter", "nlminb"), function(method) function()
  -n * getLamb(input, numeric(ncol(input)), type = type, method = method)$obj)

# For a model, IN is the response, then the regressors, then any instruments.
y <- input[, 1]; x <- input[, -1, drop = FALSE]
linear <- function(y, x, ...) gel(y ~ x, x, lm.fit(cbind(1, x), y)$coef, optlam = "Wu", ...)
slope_test <- function(y, x, value) {
  start <- lm.fit(cbind(1, x), y)$coef; start[2] <- value
  2 * n * gel(y ~ x, x, start, optlam = "Wu", eqConst = 2)$objective
}
resample <- function(compute) mean(replicate(199, compute(sample(n, replace = TRUE))))

methods <- switch(args[1],
  el = list(el(input)),
  et = by_type("ET"), hellinger = by_type("HD"), euclidean = by_type("CUE"), etel = by_type("ETEL"),
  adjusted = list(function() -statistic(rbind(input, -log(n) / 2 * colMeans(input))) / 2),
  hessian = list(function() {  # by differences of the gradient, which is n times the multiplier
    slope <- function(g) -n * getLamb(g, type = "EL", method = "Wu")$lambda
    at <- slope(input); steps <- diag(1e-6, ncol(input))
    sum(diag(apply(steps, 1, function(step) slope(input - rep(step, each = n)) - at))) / 1e-6
  }),
  mean = list(function() {
    excess <- function(at) statistic(input - at) - qchisq(0.95, 1)
    half_width <- 3 * sd(y) / sqrt(n)
    ends <- sapply(c(-1, 1), function(side) uniroot(excess, mean(y) + c(0, side * half_width), tol = 1e-8)$root)
    ends[2]
  }),
  linear = list(function() coef(linear(y, x))[2]),
  conf_int = local({ fit <- linear(y, x); list(function() confint(fit, type = "invLR")$test[2, 2]) }),
  test = list(function() slope_test(y, x, 1)),
  bootstrap = local({
    estimate <- coef(linear(y, x))[2]
    list(function() resample(function(i) slope_test(y[i], x[i, ], estimate)))
  }),
  bootstrap_mean = list(function() resample(function(i) statistic(matrix(y[i] - mean(y))))),
  glm = list(function() {
    moments <- function(b, rows) cbind(1, x) * drop(y - plogis(cbind(1, x) %*% b))
    coef(gel(moments, input, glm.fit(cbind(1, x), y, family = binomial())$coef, optlam = "Wu"))[2]
  }),
  iv = list(function() {
    w <- x[, 1]; z <- x[, -1]
    coef(gel(y ~ w, z, coef(tsls(y ~ w, z)), optlam = "Wu"))[2]
  })
)

timing <- function(method) {
  start <- now(); answer <- method(); first_seconds <- now() - start
  if (first_seconds > 1) return(c(first_seconds, answer))
  start <- now(); method()  # the first calls load and byte-compile
  calls <- max(1, round(0.05 / (now() - start)))
  batch <- function() { start <- now(); for (i in seq_len(calls)) method(); (now() - start) / calls }
  c(min(replicate(if (first_seconds > 0.3) 2 else 7, batch())), answer)
}
set.seed(1)
runs <- sapply(methods, function(method) tryCatch(suppressWarnings(timing(method)), error = function(e) c(Inf, NaN)))
writeBin(as.numeric(runs[, which.min(runs[1, ])]), args[4])
