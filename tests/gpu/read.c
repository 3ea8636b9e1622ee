/* read THREADS FILE...: reads the files as a scan does, does nothing with the bytes, and prints the seconds. */
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { WINDOW = 256 << 10, JOB = 8 << 20, MOST_THREADS = 256 };

static int file;
static atomic_long next;

static void *read_jobs(void *window) {
    for (;;) {
        const long start = atomic_fetch_add(&next, JOB);
        for (long at = start; at < start + JOB; at += WINDOW) {
            if (pread(file, window, WINDOW, at) <= 0) return NULL;
        }
    }
}

int main(int count, char **words) {
    const int threads = atoi(words[1]) < MOST_THREADS ? atoi(words[1]) : MOST_THREADS;
    char *windows = aligned_alloc(4096, (size_t)threads * WINDOW);
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int word = 2; word < count; word++) {
        pthread_t readers[MOST_THREADS];
        if ((file = open(words[word], O_RDONLY)) < 0) return perror(words[word]), 2;
        next = 0;
        for (int at = 0; at < threads; at++) pthread_create(&readers[at], NULL, read_jobs, windows + at * WINDOW);
        for (int at = 0; at < threads; at++) pthread_join(readers[at], NULL);
        close(file);
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("%f\n", end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9);
}
