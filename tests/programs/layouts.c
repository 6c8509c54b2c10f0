/* Runs the parts of libmoneq whose output Python reads, on the record in the file `given`.
 *
 *     layouts lost_node NUMBER    saves that node's lost-node record in the folder `parts`
 *     layouts rank                writes the answers to the agent's questions to `answers`
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "session/session.h"

int main(int count, char **words)
{
    RECORD(given);
    RECORD(result);
    char piece[4096];
    FILE *file = fopen("given", "r");
    for (size_t size; (size = fread(piece, 1, sizeof piece, file));)
        record_append(&given, piece, size);
    fclose(file);

    if (count == 3 && strcmp(words[1], "lost_node") == 0) {
        bundle lost = {0};
        bundle_of_lost_node(&lost, &given);
        bundle_save(&lost, &given, atoi(words[2]), &result);
        bundle_clear(&lost);
        return 0;
    }
    describe_rank(&result, 0, &given);
    file = fopen("answers", "w");
    fwrite(result.bytes, 1, result.size, file);
    return fclose(file);
}
