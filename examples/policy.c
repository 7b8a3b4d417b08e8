/* Balances a simulated pole with the policy that policy.py trains and exports. */
#include <math.h>
#include <stdio.h>

#include "policy.h"

enum { POSITION, SPEED, ANGLE, RATE };
enum { STEPS = 1000 };
static const float SECONDS_PER_STEP = 0.02f;

int main(void) {
    float state[4] = {[ANGLE] = 0.15f};
    for (int step = 0; step < STEPS; step++) {
        float force;
        int status = policy(state, &force, NULL);
        if (status) {
            fprintf(stderr, "%s\n", policy_error(status));
            return 1;
        }

        float acceleration = force - 0.1f * sinf(state[ANGLE]);
        float turning = 9.8f * sinf(state[ANGLE]) - acceleration * cosf(state[ANGLE]);
        state[POSITION] += SECONDS_PER_STEP * state[SPEED];
        state[SPEED] += SECONDS_PER_STEP * acceleration;
        state[ANGLE] += SECONDS_PER_STEP * state[RATE];
        state[RATE] += SECONDS_PER_STEP * turning;
        if (fabsf(state[ANGLE]) > 0.5f) {
            printf("the pole fell after %d steps\n", step);
            return 1;
        }
    }
    printf("the pole stood for all %d steps, and ends at an angle of %.4f\n", STEPS, state[ANGLE]);
    return 0;
}
