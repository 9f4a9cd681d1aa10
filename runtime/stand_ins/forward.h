// Forwards one of NVIDIA's entry points to dsconform's runtime, without knowing its signature. Every argument that the
// runtime reads is passed as integers, so handing on the registers and the first words of the stack hands on them all.
typedef unsigned long Word;
#define PARAMETERS Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, Word k, Word l
typedef Word Function(PARAMETERS);

Function *dsconform_entry_point(const char *name, int release);
Word dsconform_lacks(const char *name);

#define FORWARD(name)                                                                  \
  Word name(PARAMETERS) {                                                              \
    static Function *target;                                                           \
    if (!target) target = dsconform_entry_point(#name, RELEASE);                       \
    return target ? target(a, b, c, d, e, f, g, h, i, j, k, l) : dsconform_lacks(#name); \
  }
