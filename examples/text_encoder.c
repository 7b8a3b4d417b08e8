/* Prints how like the first text each of its arguments is. text_encoder.py exports the library and builds this. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "encode.h"

enum { WIDTH = 128 };

int main(int argc, char **argv) {
    void *workspace = malloc(encode_workspace_bytes()); /* enough for any length */
    float first[WIDTH], vector[WIDTH];
    for (int at = 1; at < argc; at++) {
        int64_t length = (int64_t)strlen(argv[at]);
        int status = encode(length, (const uint8_t *)argv[at], vector, workspace);
        if (status) {
            fprintf(stderr, "%s\n", encode_error(status));
            return status;
        }
        if (at == 1) memcpy(first, vector, sizeof first);
        float likeness = 0;
        for (int i = 0; i < WIDTH; i++) likeness += first[i] * vector[i];
        printf("%6.3f %4d bytes  %.40s\n", likeness, (int)length, argv[at]);
    }
    free(workspace);
    return 0;
}
