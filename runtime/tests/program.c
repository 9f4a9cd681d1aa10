// A program that uses CUDA's driver and runtime as their manuals describe. Its argument says what it tries.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char PTX[] =
    ".version 8.0\n.target sm_80\n.address_size 64\n.file 1 \"twice.cu\"\n"
    ".global .u32 factor = 2;\n"
    // The structure holds a pointer to a table, which holds the address of the values.
    ".visible .entry twice(.param .align 8 .b8 arguments[16]) {\n"
    "  .reg .b64 %a<3>; .reg .b32 %r<3>;\n"
    "  ld.param.u64 %a0, [arguments+8]; ld.global.u64 %a0, [%a0];\n"
    "  mov.u32 %r0, %tid.x; mad.wide.u32 %a1, %r0, 4, %a0;\n"
    "  .loc 1 7 0\n"
    "  ld.global.u32 %r1, [%a1]; ld.global.u32 %r2, [factor]; mul.lo.u32 %r1, %r1, %r2; st.global.u32 [%a1], %r1;\n"
    "  ret;\n}\n";

typedef unsigned long Word;
typedef int Call(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word);
static int call(const char *name, const Word *w) {
  return ((Call *)dlsym(RTLD_DEFAULT, name))(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10],
                                             w[11], w[12], w[13], w[14], w[15]);
}
#define TRY(name, ...) call(#name, (Word[16]){__VA_ARGS__})
#define REQUIRE(holds) if (!(holds)) { printf("line %d: %s\n", __LINE__, #holds); exit(40); }
#define DO(...) REQUIRE(TRY(__VA_ARGS__) == 0)
#define AT(place) (Word) & place

static Word kernel, table;

static int launch(Word threads, Word shared_bytes, Word stream) {
  Word arguments[2] = {0, table};
  void *list[] = {arguments};
  return TRY(cuLaunchKernel, kernel, 1, 1, 1, threads, 1, 1, shared_bytes, stream, AT(list));
}

int main(int count, char **words) {
  Word module, values, stream, graph, runnable, factor;
  unsigned host[3] = {1, 2, 3}, five = 5;
  DO(cuModuleLoadData, AT(module), AT(PTX));
  DO(cuModuleGetFunction, AT(kernel), module, (Word) "twice");
  DO(cudaMalloc, AT(values), sizeof host + (strstr(words[1], "apart") ? 4 : 0));
  DO(cudaMalloc, AT(table), 8);
  DO(cudaMemcpy, values, AT(host), sizeof host);
  DO(cudaMemcpy, table, AT(values), 8);
  const char *job = words[1];
  if (!strcmp(job, "right")) {
    REQUIRE(launch(3, 0, 0) == 0);
    DO(cuModuleGetGlobal_v2, AT(factor), 0, module, (Word) "factor");
    DO(cuMemcpyHtoD_v2, factor, AT(five), 4);
    REQUIRE(launch(2, 0, 0) == 0);
    DO(cudaMemcpy, AT(host), values, sizeof host);
    REQUIRE(host[0] == 10 && host[1] == 20 && host[2] == 6);
    REQUIRE(TRY(cudaMemcpy, AT(host), values + 4, sizeof host) == 1 && TRY(cudaGetLastError, 0) == 1);
    REQUIRE(TRY(cudaGetLastError, 0) == 0);
    return 7;
  } else if (!strcmp(job, "overrun")) {
    launch(4, 0, 0);
  } else if (!strcmp(job, "freed")) {
    DO(cudaFree, values);
    DO(cudaMalloc, AT(values), sizeof host);
    launch(3, 0, 0);
  } else if (!strcmp(job, "pageable") || !strcmp(job, "registered")) {
    if (!strcmp(job, "registered")) DO(cudaHostRegister, AT(host), sizeof host);
    values = AT(host);
    DO(cudaMemcpy, table, AT(values), 8);
    if (launch(3, 0, 0) == 0) REQUIRE(host[2] == ~0u && TRY(cudaDeviceSynchronize, 0) == 0 && host[2] == 6);
  } else if (!strncmp(job, "streams", 7)) {
    // Two launches on one buffer, and whatever the job puts between them.
    Word first, event;
    DO(cudaStreamCreateWithFlags, AT(stream), !strstr(job, "blocking"));
    DO(cudaStreamCreateWithFlags, AT(first), 1);
    DO(cudaEventCreate, AT(event));
    if (strstr(job, "default")) first = 0;
    if (strstr(job, "graph")) DO(cudaStreamBeginCapture, first);
    if (strstr(job, "early")) DO(cudaEventRecord, event, first);
    REQUIRE(launch(3, 0, first) == 0);
    if (strstr(job, "late")) DO(cudaEventRecord, event, first);
    if (strstr(job, "host")) DO(cudaEventSynchronize, event);
    if (strstr(job, "wait")) DO(cudaStreamWaitEvent, stream, event);
    if (strstr(job, "apart")) DO(cudaMemsetAsync, values + 12, 0, 4, stream);
    if (!strstr(job, "apart")) REQUIRE(launch(1, 0, stream) == 0);
    if (strstr(job, "graph")) {
      DO(cudaEventRecord, event, stream);
      DO(cudaStreamWaitEvent, first, event);
      DO(cudaStreamEndCapture, first, AT(graph));
      for (int replay = 0; replay < 2; replay++) DO(cudaGraphLaunch, graph, 0);
    }
  } else if (!strncmp(job, "upload", 6)) {
    unsigned *pinned;
    DO(cudaMallocHost, AT(pinned), 12);
    pinned[1] = 1;
    DO(cudaMemcpyAsync, values, (Word)pinned, 12, 1, 0);
    if (strstr(job, "waited")) DO(cudaStreamSynchronize, 0);
    pinned[1] = 2;
    DO(cudaDeviceSynchronize, 0);
  } else if (!strcmp(job, "shared")) {
    REQUIRE(launch(3, 64 << 10, 0) == 1);
    REQUIRE(TRY(cuFuncSetAttribute, kernel, 17, 1) == 1);
    DO(cuFuncSetAttribute, kernel, 8, 64 << 10);
    REQUIRE(launch(3, 64 << 10, 0) == 0);
  } else if (!strcmp(job, "graph")) {
    DO(cudaStreamCreate, AT(stream));
    DO(cudaStreamBeginCapture, stream);
    REQUIRE(launch(3, 0, stream) == 0);
    DO(cudaStreamEndCapture, stream, AT(graph));
    DO(cudaGraphInstantiate, AT(runnable), graph);
    DO(cudaGraphDestroy, graph);
    for (int replay = 0; replay < 3; replay++) DO(cudaGraphLaunch, runnable, stream);
    DO(cudaMemcpy, AT(host), values, sizeof host);
    REQUIRE(host[0] == 8);
    DO(cudaStreamBeginCapture, stream);
    REQUIRE(TRY(cudaStreamSynchronize, stream) == 900 && TRY(cudaStreamEndCapture, stream, AT(graph)) == 901);
  } else if (!strcmp(job, "im2col")) {
    _Alignas(64) unsigned map[32];
    Word shape[] = {32, 5, 4, 3}, strides[] = {64, 320, 1280};
    int lower[] = {-1, -2}, upper[] = {1, 2}, steps[] = {1, 1, 1, 1};
#define TENSOR AT(map), 1, 4, values, AT(shape), AT(strides)
    DO(cuTensorMapEncodeIm2col, TENSOR, AT(lower), AT(upper), 32, 64, AT(steps), 0, 2, 0, 0);
    REQUIRE(map[19] == 0x0201feff);
    REQUIRE(TRY(cuTensorMapEncodeIm2col, TENSOR, AT(lower), AT(upper), 32, 1025, AT(steps), 0, 2, 0, 0) == 1);
    return TRY(cuTensorMapEncodeIm2colWide, TENSOR, -1, 1, 32, 64, AT(steps), 0, 0, 2, 0, 0) != 0;
  } else if (!strcmp(job, "texture")) {
    TRY(cudaCreateTextureObject, 0);
  } else if (!strcmp(job, "capability")) {
    int major;
    DO(cudaDeviceGetAttribute, AT(major), 75, 0);
    return major;
  }
  return 0;
}
