// Forwards one of NVIDIA's entry points to dsconform's runtime, without knowing its signature. Every argument that the
// runtime reads is passed as integers, so handing on the registers and the first words of the stack hands on them all.
typedef unsigned long Word;
// cuTensorMapEncodeIm2colWide has the most, 16.
#define PARAMETERS                                                \
  Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, \
      Word i, Word j, Word k, Word l, Word m, Word n, Word o, Word p
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p
typedef Word Function(PARAMETERS);

Function *dsconform_entry_point(const char *name, int release);
Word dsconform_lacks(const char *name);

#define FORWARD(name)                                            \
  Word name(PARAMETERS) {                                        \
    static Function *target;                                     \
    if (!target) target = dsconform_entry_point(#name, RELEASE); \
    return target ? target(ARGUMENTS) : dsconform_lacks(#name);  \
  }
