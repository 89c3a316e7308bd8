/* liblbfgs on the chained Rosenbrock function, with a hand-written gradient. Built by native.py. */

#include <lbfgs.h>
#include <math.h>

typedef struct {
    int max_iterations;
    double gtol;
    int iterations;
    int evaluations;
} Run;

static double evaluate(void *run, const double *restrict x, double *restrict g, const int n, const double step)
{
    double value = 0;
    ((Run *)run)->evaluations++;
    /* Each entry of g is written once, so that the loop vectorises. */
    for (int i = 1; i < n - 1; i++) {
        double behind = x[i] - x[i - 1] * x[i - 1], ahead = x[i + 1] - x[i] * x[i];
        value += 100 * ahead * ahead + (1 - x[i]) * (1 - x[i]);
        g[i] = 200 * behind - 400 * x[i] * ahead - 2 * (1 - x[i]);
    }
    double first = x[1] - x[0] * x[0];
    g[0] = -400 * x[0] * first - 2 * (1 - x[0]);
    g[n - 1] = 200 * (x[n - 1] - x[n - 2] * x[n - 2]);
    return value + 100 * first * first + (1 - x[0]) * (1 - x[0]);
}

static int should_stop(void *pointer, const double *x, const double *g, const double value, const double x_norm,
                       const double g_norm, const double step, int n, int iteration, int trials)
{
    Run *run = pointer;
    run->iterations = iteration;
    if (iteration >= run->max_iterations)
        return 1;
    for (int i = 0; i < n; i++)
        if (fabs(g[i]) > run->gtol)
            return 0;
    return 1;
}

void solve(int n, double *x, int memory, int max_iterations, double gtol, int *counts)
{
    Run run = {max_iterations, gtol, 0, 0};
    lbfgs_parameter_t options;
    lbfgs_parameter_init(&options);
    options.m = memory;
    options.epsilon = 0;
    lbfgs(n, x, 0, evaluate, should_stop, &run, &options);
    counts[0] = run.iterations;
    counts[1] = run.evaluations;
}
