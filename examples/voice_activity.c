/* Reads frames of floats as they arrive, and prints the probability of a voice in each.
   voice_activity.py writes vad.h and vad.c, and compiles them with this file. */

#include <stdio.h>

#include "vad.h"

int main(void)
{
    static vad_state state;
    float bands[VAD_INPUT_FRAME_SIZE], voice[VAD_OUTPUT_MAX_FRAMES * VAD_OUTPUT_FRAME_SIZE];

    vad_reset(&state);
    while (fread(bands, sizeof bands, 1, stdin) == 1) {
        const int frames = vad_frame(&state, bands, voice);
        if (frames < 0) return 1;
        for (int i = 0; i < frames; i++) printf("%.9g\n", voice[i]);
    }
    return 0;
}
